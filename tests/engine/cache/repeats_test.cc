// Numbered calls, rows that leave their position to the engine, and why a handle is stale.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "attnd/tests/engine/harness/request.h"
#include "attnd/tests/engine/harness/scheduler.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;

// A step that can be sent any number of times. Its rows at position 0 are `at_end`, unless they rewind or have a table.
class Repeatable {
 public:
  Repeatable(Scheduler& s, const Rows& rows, Call call = {})
      : s_(s), request_(s.engine(), s.model().cache(), scales_for(s), rows, with_data(s, rows, std::move(call))) {
    rows_.assign(request_.step().rows.begin(), request_.step().rows.end());
    for (Row& row : rows_) row.at_end = row.position == 0 && !row.rewind && !row.page_table;
    request_.step().rows = rows_;
  }

  std::string send(uint64_t number) {
    Result<Pending> result = s_.engine().submit({s_.handle(), number}, request_.step());
    if (result.ok()) reply = request_.unpack(result.value().wait());
    return outcome(result);
  }

  Reply reply;

 private:
  static std::optional<CacheScales> scales_for(Scheduler& s) {
    return s.model().cache().dtype == DType::kFP8 ? std::optional(CacheScales{1.0F / 64, 1.0F / 16}) : std::nullopt;
  }

  static Call with_data(Scheduler& s, const Rows& rows, Call call) {
    call.input = DType::kBF16;
    call.data = s.draw(tokens_in(rows), call.attends() ? call.group : 0);
    return call;
  }

  Scheduler& s_;
  Request request_;
  std::vector<Row> rows_;
};

TEST_CASE("A repeated step gets its first results, and appends nothing", "[repeats][short]") {
  Scheduler s(
      {.layers = 2, .dtype = GENERATE(DType::kBF16, DType::kFP8), .scheduler_pages = 4, .batch_invariant = true});
  s.fill(1, 700, 1);
  const Call call = GENERATE(Call{.layer = 1}, Call{.mode = Mode::kAppendOnly, .layer = 1},
                             Call{.mode = Mode::kAppendOnly, .layer = 1, .skip_read_back = true},
                             Call{.layer = 1, .options = {.window = 40, .inv_freq = frequencies(16)}});
  Repeatable step(s, {{1}, {9, 0, 0}, {2, 0, 70}, paged(3, 5, 20, {2, 0})}, call);
  REQUIRE(step.send(7) == "accepted");
  const Reply first = step.reply;
  REQUIRE(Repeatable(s, {{1, 0, 30}, {2}}, {.layer = 1}).send(8) == "accepted");
  REQUIRE(Repeatable(s, {rewound(1, 0)}).send(9) == "accepted");

  REQUIRE(step.send(7) == "accepted");
  check_same_bits(step.reply.out, first.out);
  check_same_bits(step.reply.lse, first.lse);
  check_same_bits(step.reply.k_rd, first.k_rd);
  check_same_bits(step.reply.v_rd, first.v_rd);
  CHECK(step.reply.free_pages == first.free_pages);
  CHECK(s.lengths() == Lengths{{1, {1, 731}}, {2, {0, 71}}, {3, {}}});
}

TEST_CASE("A repeat is not computed from other tokens than the step's own", "[repeats]") {
  Scheduler s;
  Repeatable step(s, {{1, 0, 5}});
  REQUIRE(step.send(1) == "accepted");
  SECTION("after a rewind") { REQUIRE(Repeatable(s, {rewound(1, 4)}).send(0) == "accepted"); }
  SECTION("after the id has been used again") {
    s.release({1});
    s.fill(1, 5);
  }
  SECTION("after 64 more calls") {
    for (uint64_t call = 2; call <= 65; ++call) REQUIRE(s.engine().release({s.handle(), call}, {}).ok());
  }
  CHECK(step.send(1) == "malformed");
  CHECK(s.lengths() == Lengths{{1, {5}}});
}

TEST_CASE("Other calls get their first answers too, and Recover stops those that have not come", "[repeats]") {
  Scheduler s({.pages = 2});
  Engine& engine = s.engine();
  s.fill(1, 32);
  const SequenceId ids[] = {1, 2};
  const auto fork = [&](uint64_t call) { return outcome(engine.fork({s.handle(), call}, 1, {ids + 1, 1})); };
  Repeatable step(s, {{3}});
  CHECK(step.send(1) == "no-pages");
  CHECK(fork(2) == "accepted");
  CHECK(fork(2) == "accepted");
  CHECK(engine.release({s.handle(), 4}, ids).value() == 2);
  s.release({1});
  CHECK(step.send(1) == "no-pages");
  s.fill(1, 1);
  CHECK(engine.release({s.handle(), 4}, ids).value() == 2);

  std::string verdicts;
  for (const auto& [call, accepted] : engine.recover({s.handle(), 6}).value()) {
    verdicts += std::to_string(call) + (accepted ? "+" : "-");
  }
  CHECK(verdicts == "1-2+4+");
  for (const uint64_t call : {3, 5, 6}) CHECK(fork(call) == "malformed");
  CHECK(s.lengths() == Lengths{{1, {1}}});
  CHECK(fork(7) == "accepted");
}

TEST_CASE("A row at the end is held to the limit on the context", "[repeats][limits]") {
  Scheduler s({.limits = {.context = 20}});
  s.fill(1, 19);
  CHECK(Repeatable(s, {{1, 0, 2}}).send(0) == "over-limit");
  CHECK(Repeatable(s, {{1}}).send(0) == "accepted");
}

TEST_CASE("A stale handle says why", "[repeats][lifecycle]") {
  Scheduler s;
  Engine& engine = s.engine();
  const auto why = [&](Handle handle) { return engine.list_sequences(handle).refusal().message; };
  const Handle first = engine.open("a").value().handle;
  const Handle second = engine.open("a").value().handle;
  REQUIRE(engine.close(second).ok());
  const Handle brief = engine.open("b", 1ms).value().handle;
  for (int i = 0; i < 1000 && engine.list_names().size() > 1; ++i) std::this_thread::sleep_for(10ms);
  CHECK_THAT(why(first), ContainsSubstring("reopened"));
  CHECK_THAT(why(second), ContainsSubstring("closed"));
  CHECK_THAT(why(brief), ContainsSubstring("expired"));
  CHECK_THAT(why(Scheduler().handle()), ContainsSubstring("another instance"));
}

TEST_CASE("A lease does not run while its name is being moved", "[lifecycle]") {
  Scheduler s;
  const Handle mover = s.engine().open("a", 1ms, /*for_move=*/true).value().handle;
  std::this_thread::sleep_for(100ms);
  REQUIRE(s.engine().detach(mover, 1ms).ok());
  for (int i = 0; i < 1000 && s.engine().list_names().size() > 1; ++i) std::this_thread::sleep_for(10ms);
  CHECK(s.engine().list_names().size() == 1);
}

TEST_CASE("A forked child is refused, and may destroy what it has inherited", "[lifecycle]") {
  auto s = std::make_unique<Scheduler>();
  s->submit({{1, 0, 50}}, {.inputs_in = Memory::kMapped});
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    try {
      s->engine().describe();
    } catch (const EngineError&) {
      s.reset();
      _exit(0);
    }
    _exit(1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  s->step({{1, 50}});
}

}  // namespace
}  // namespace attnd::testing
