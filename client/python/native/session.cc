// The C++ client, for Python.
#include <grpcpp/support/status_code_enum.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include "attnd/client/client.h"
#include "attnd/client/copy.h"
#include "attnd/client/python/native/step.h"
#include "attnd/common/fork_guard.h"
#include "attnd/runtime/validate.h"

namespace attnd::python {
namespace {

using namespace nb::literals;
using client::Client;
using client::Session;
using Lease = std::optional<uint32_t>;
using Path = std::optional<std::string>;
using Unlocked = nb::call_guard<WithoutGil>;

constexpr std::chrono::seconds kHastyTimeout(2);

std::chrono::milliseconds to_milliseconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(from_seconds(seconds));
}

std::optional<std::chrono::seconds> to_lease(Lease lease) {
  return lease ? std::optional(std::chrono::seconds(*lease)) : std::nullopt;
}

void set_tensor(v1::Tensor& to, const Tensor& from, bool with_data) {
  to.set_dtype(static_cast<v1::DType>(from.dtype));
  to.mutable_shape()->Assign(from.shape.begin(), from.shape.end());
  if (with_data) to.set_data(from.data.data(), from.data.size());
}

void set_scales(auto& request, const std::optional<CacheScales>& scales) {
  if (!scales) return;
  request.mutable_cache_scales()->set_k(scales->k);
  request.mutable_cache_scales()->set_v(scales->v);
}

void set_options(v1::AttentionOptions& to, const AttentionOptions& from) {
  if (from.scale) to.set_scale(*from.scale);
  to.set_window(from.window);
  to.set_softcap(from.softcap);
  to.mutable_sinks()->Assign(from.sinks.begin(), from.sinks.end());
  if (!from.rope) return;
  to.mutable_rope()->mutable_inv_freq()->Assign(from.rope->inv_freq.begin(), from.rope->inv_freq.end());
  to.mutable_rope()->set_interleaved(from.rope->interleaved);
  to.mutable_rope()->set_magnitude(from.rope->magnitude);
}

client::Step to_request(const Step& step, bool with_data = true) {
  client::Step request;
  request.set_layer(step.layer);
  for (const Row& row : step.rows) {
    v1::Row& to =
        client::add_row(request, row.sequence, row.at_end ? std::nullopt : std::optional(row.position), row.tokens);
    to.set_rewind(row.rewind);
    to.mutable_parents()->Assign(row.parents.begin(), row.parents.end());
    if (row.rope_position) to.set_rope_position(*row.rope_position);
    if (!row.page_table) continue;
    to.mutable_page_table()->set_keep(row.page_table->keep);
    to.mutable_page_table()->mutable_pages()->Assign(row.page_table->pages.begin(), row.page_table->pages.end());
  }
  if (step.q) set_tensor(*request.mutable_q(), *step.q, with_data);
  if (step.k) set_tensor(*request.mutable_k(), *step.k, with_data);
  if (step.v) set_tensor(*request.mutable_v(), *step.v, with_data);
  set_options(*request.mutable_options(), step.options);
  set_scales(request, step.cache_scales);
  request.set_output_dtype(static_cast<v1::DType>(step.output_dtype));
  request.set_skip_read_back(step.skip_read_back);
  request.set_return_lse(step.return_lse);
  return request;
}

nb::object to_bytes(const v1::Tensor& tensor) {
  if (tensor.dtype() == v1::DTYPE_UNSPECIFIED) return nb::none();
  return nb::bytearray(tensor.data().data(), tensor.data().size());
}

nb::tuple to_tuple(const client::Reply& reply) {
  return nb::make_tuple(to_bytes(reply.out()), to_bytes(reply.k_rd()), to_bytes(reply.v_rd()), to_bytes(reply.lse()),
                        reply.free_pages());
}

// A step's `attnd.Outputs`, made before its reply comes. They take Python half as long to make as a small step takes.
class EarlyOutputs {
 public:
  // Of a step whose tensors are on the host.
  EarlyOutputs(nb::handle step, const Outputs& shapes) {
    const std::array tensors = {&shapes.out, &shapes.k_rd, &shapes.v_rd, &shapes.lse};
    for (size_t i = 0; i < tensors.size(); ++i) {
      buffers_[i] = *tensors[i] ? nb::object(nb::bytearray(nullptr, bytes_of(*tensors[i]))) : nb::none();
    }
    outputs_ = step.attr("outputs")(nb::make_tuple(buffers_[0], buffers_[1], buffers_[2], buffers_[3], 0));
  }

  nb::object filled_from(const client::Reply& reply) const {
    const std::array tensors = {&reply.out(), &reply.k_rd(), &reply.v_rd(), &reply.lse()};
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::span<std::byte> to = buffers_[i].is_none() ? std::span<std::byte>() : bytes_in(buffers_[i]);
      if (to.size() != tensors[i]->data().size()) {
        throw client::OutcomeUnknown(grpc::INTERNAL, "the reply's tensors do not have the step's shapes", "");
      }
      std::ranges::copy(std::as_bytes(std::span(tensors[i]->data())), to.begin());
    }
    outputs_.attr("free_pages") = reply.free_pages();
    return outputs_;
  }

 private:
  std::array<nb::object, 4> buffers_;
  nb::object outputs_;
};

// Of the step's results, if it is well formed. A `v_dim` of 0 stands for that of q.
Outputs shapes_of(Step step, uint32_t v_dim) {
  step.layer = 0;
  return outputs_of(step, {.head_dim = v_dim != 0 || !step.q ? v_dim : step.q->shape[2]});
}

// Returns its `attnd.Outputs`. A small step is sent under the GIL, which is then given up only once.
nb::object run_step(const Session& session, nb::handle from) {
  constexpr uint64_t kSmallBytes = 64 << 10;
  const ParsedStep parsed(from);
  const Step& step = parsed.step;
  const nb::object device = from.attr("device");
  const bool is_on_host = device.is_none() || nb::cast<std::string>(device.attr("type")) == "cpu";
  const auto is_small = [](const auto& tensor) {
    return !tensor || (bytes_of(tensor) > 0 && bytes_of(tensor) <= kSmallBytes);
  };
  if (!is_on_host || (!step.q && !step.k) || !is_small(step.q) || !is_small(step.k) || !is_small(step.v)) {
    return from.attr("outputs")(to_tuple(without_gil([&] { return session.step(to_request(step)); })));
  }
  std::optional<EarlyOutputs> outputs;
  std::optional<WithoutGil> released;
  const client::Reply reply = session.step(to_request(step), [&] {
    outputs.emplace(from, shapes_of(step, nb::cast<uint32_t>(from.attr("v_dim"))));
    released.emplace();
  });
  released.reset();
  return outputs->filled_from(reply);
}

std::vector<uint32_t> list_of(const google::protobuf::RepeatedField<uint32_t>& values) {
  return {values.begin(), values.end()};
}

nb::tuple to_tuple(const v1::DescribeResponse& daemon) {
  const v1::Cache& cache = daemon.cache();
  const v1::Limits& limits = daemon.limits();
  nb::list groups;
  for (const v1::LayerGroup& group : daemon.groups()) {
    groups.append(nb::make_tuple(nb::make_tuple(group.kv_heads(), group.head_dim(), group.v_dim(), group.window(),
                                                group.chunk(), group.latent()),
                                 list_of(group.layers()), group.page_bytes(), group.used_pages(), group.free_pages()));
  }
  return nb::make_tuple(
      daemon.version(), daemon.backend(), daemon.device(),
      nb::make_tuple(cache.layers(), cache.kv_heads(), cache.head_dim(), client::name_of(cache.dtype()),
                     cache.page_size(), cache.pages(), cache.scheduler_pages(), cache.free_pages()),
      nb::make_tuple(limits.rows(), limits.tokens(), limits.q_heads(), limits.context(), limits.sequences(),
                     limits.message_bytes()),
      daemon.batch_invariant(), groups, daemon.host_cache_bytes());
}

uint32_t keep_paths(const Session& session,
                    const std::vector<std::tuple<uint64_t, uint32_t, std::vector<uint32_t>>>& from) {
  std::vector<v1::KeptPath> paths;
  for (const auto& [sequence, position, tokens] : from) {
    v1::KeptPath& path = paths.emplace_back();
    path.set_sequence(sequence);
    path.set_position(position);
    path.mutable_tokens()->Assign(tokens.begin(), tokens.end());
  }
  return session.keep_paths(paths);
}

template <auto Method>
uint32_t with_keys(const Session& session, uint64_t sequence, const nb::bytes& keys) {
  const std::string_view bytes(keys.c_str(), keys.size());
  return without_gil([&] { return (session.*Method)(sequence, bytes); });
}

template <auto Method, typename... More>
nb::tuple with_file(const Session& session, const nb::bytes& name, const More&... more) {
  const std::filesystem::path path = name.c_str();
  const v1::Contents contents = without_gil([&] { return (session.*Method)(path, more...); });
  return nb::make_tuple(contents.names(), contents.sequences(), contents.published_pages(), contents.bytes());
}

nb::tuple read(const Session& session, nb::handle from) {
  const CacheRead read = parse_read(from);
  v1::ReadCacheRequest request;
  request.set_sequence(read.sequence);
  request.set_layer(read.layer);
  request.set_position(read.position);
  request.set_tokens(read.tokens);
  request.set_to_end(read.to_end);
  request.set_output_dtype(static_cast<v1::DType>(read.output_dtype));
  set_scales(request, read.cache_scales);
  const v1::ReadCacheResponse reply = without_gil([&] { return session.read(request); });
  return nb::make_tuple(to_bytes(reply.k()), to_bytes(reply.v()));
}

// Ends the session by `leave`. It is no failure if the sequences are gone or are another client's, nor any in haste.
void end(const Session& session, bool in_haste, auto leave) {
  try {
    if (in_haste) session.hurry(kHastyTimeout);
    leave();
  } catch (const client::Refused& refused) {
    const bool is_moot =
        refused.reason() == client::Reason::kStaleHandle || refused.reason() == client::Reason::kDraining;
    if (!is_moot && !in_haste) throw;
  } catch (const client::OutcomeUnknown&) {
    if (!in_haste) throw;
  }
  session.disconnect();
}

void define_client(nb::module_& module) {
  nb::class_<v1::Sequence>(module, "Sequence")
      .def_prop_ro("id", &v1::Sequence::id)
      .def_prop_ro("lengths", [](const v1::Sequence& one) { return list_of(one.lengths()); })
      .def_prop_ro("firsts", [](const v1::Sequence& one) { return list_of(one.firsts()); })
      .def_prop_ro("swapped", &v1::Sequence::swapped)
      .def_prop_ro("pages", &v1::Sequence::pages)
      .def_prop_ro("copied_at", [](const v1::Sequence& one) { return one.lineage().copied_at(); })
      .def("is_superseded_by", [](const v1::Sequence& one, const v1::Sequence& other) {
        return client::is_superseded(one.lineage(), other.lineage());
      });

  // A daemon that has answered, and its lane. No name is open yet, so nobody has been fenced.
  struct Daemon {
    Client client;
    v1::DescribeResponse description;
    client::OpenOptions options;
  };
  const auto dial = [](const std::string& address, double timeout, double reconnect_timeout, const Path& lane,
                       const Path& token_file, const std::optional<std::tuple<Path, Path, Path, Path>>& tls) {
    client::Credentials credentials{.token_file = token_file, .tls = tls.has_value()};
    if (tls)
      std::tie(credentials.tls_ca, credentials.tls_cert, credentials.tls_key, credentials.tls_server_name) = *tls;
    std::optional<Client> client;
    try {
      client.emplace(address, to_milliseconds(timeout), credentials, to_milliseconds(reconnect_timeout));
    } catch (const std::runtime_error& error) {
      throw client::Refused(0, "malformed", error.what());
    }
    return Daemon{*client, client->describe(), {.lane = lane ? client->lane(*lane) : nullptr}};
  };
  module.def("dial", dial, Unlocked(), "address"_a, "timeout"_a, "reconnect_timeout"_a, "lane"_a.none(),
             "token_file"_a.none(), "tls"_a.none());

  nb::class_<Daemon>(module, "Daemon")
      .def_prop_ro("address", [](const Daemon& daemon) { return daemon.client.address(); })
      .def_prop_ro("instance", [](const Daemon& daemon) { return daemon.description.instance(); })
      .def_prop_ro("description", [](const Daemon& daemon) { return to_tuple(daemon.description); })
      .def(
          "metrics", [](const Daemon& daemon) { return daemon.client.metrics(); }, Unlocked())
      .def("names",
           [](const Daemon& daemon) {
             nb::list names;
             for (const v1::Name& name : without_gil([&] { return daemon.client.names(); })) {
               names.append(nb::make_tuple(name.name(), name.sequences(), name.pages(), name.lease_seconds(),
                                           name.tag(), name.detached()));
             }
             return names;
           })
      .def(
          "sequences_of",
          [](const Daemon& daemon, const std::string& name) { return daemon.client.sequences_of(name); }, Unlocked())
      .def(
          "open",
          [](Daemon& daemon, const std::string& name, Lease lease) {
            return daemon.client.open(name, to_lease(lease), std::exchange(daemon.options, {}));
          },
          Unlocked(), "name"_a, "lease"_a.none());
}

void define_copy(nb::module_& module) {
  struct Copy {
    std::shared_ptr<client::Copy> copy;
  };
  const auto start = [](const std::vector<Session>& targets, const std::string& name, uint64_t chunk_bytes) {
    std::vector<Client> clients;
    for (const Session& target : targets) clients.push_back(target.client());
    return Copy{make_unforkable<client::Copy>(clients, name, chunk_bytes)};
  };
  module.def("staging_name", client::staging_name);
  module.def("start_copy", start, Unlocked());

  nb::class_<Copy>(module, "Copy")
      .def("rewind", [](Copy& c, uint64_t sequence, uint32_t layer,
                        uint32_t position) { c.copy->rewind(sequence, layer, position); })
      .def("chunk_tokens",
           [](Copy& c, const Session& source) { return c.copy->chunk_tokens(source.daemon().limits()); })
      .def(
          "catch_up",
          [](Copy& c, const std::vector<Session>& sources, const v1::Sequence& sequence, bool in_use) {
            return c.copy->catch_up(sources, {sequence}, in_use);
          },
          Unlocked())
      .def(
          "publish",
          [](Copy& c, size_t target, const Session& to, const v1::Sequence& original) {
            c.copy->publish(target, to, original);
          },
          Unlocked())
      .def(
          "close", [](Copy& c) { c.copy.reset(); }, Unlocked());
}

}  // namespace

void define_session(nb::module_& module) {
  define_client(module);
  define_copy(module);

  using Pending = client::Pending<client::Reply>;
  nb::class_<Pending>(module, "Pending")
      .def(
          "wait",
          [](const Pending& pending, std::optional<double> seconds) { return pending.wait_for(from_seconds(seconds)); },
          Unlocked(), "seconds"_a.none())
      .def("result", [](const Pending& pending) { return to_tuple(*without_gil([&] { return &pending.wait(); })); });

  nb::class_<Session>(module, "Session")
      .def_prop_ro("resumed", &Session::resumed)
      .def("step", run_step)
      .def("submit",
           [](const Session& session, nb::handle from) {
             const ParsedStep parsed(from);
             return without_gil([&] { return session.submit(to_request(parsed.step)); });
           })
      .def(
          "reserve",
          [](const Session& session, nb::handle from) {
            const auto outline =
                from.is_none() ? nullptr : std::make_unique<client::Step>(to_request(ParsedStep(from).step, false));
            without_gil([&] { session.reserve(outline.get()); });
          },
          "step"_a.none())
      .def("read", read)
      .def("fork", &Session::fork, Unlocked(), "source"_a, "targets"_a, "length"_a.none())
      .def("truncate", &Session::truncate, Unlocked())
      .def("release", &Session::release, Unlocked())
      .def("keep_paths", keep_paths, Unlocked())
      .def("publish", with_keys<&Session::publish>)
      .def("adopt", with_keys<&Session::adopt>)
      .def("swap_out", &Session::swap_out, Unlocked())
      .def("drop_prefixes", &Session::drop_prefixes, Unlocked())
      .def("save", with_file<&Session::save>)
      .def("restore", with_file<&Session::restore, std::function<bool()>>, "path"_a, "confirm"_a = nb::none())
      .def("discard", &Session::discard, Unlocked())
      .def("sequences", &Session::list, Unlocked())
      .def("list_sequences",
           [](const Session& session) {
             nb::list list;
             for (const v1::Sequence& each : without_gil([&] { return session.list(); })) {
               list.append(nb::make_tuple(each.id(), list_of(each.lengths()), each.pages(), list_of(each.firsts()),
                                          each.swapped()));
             }
             return list;
           })
      .def("describe", [](const Session& session) { return to_tuple(without_gil([&] { return session.describe(); })); })
      .def(
          "rename",
          [](const Session& session, const std::string& name, Lease lease, uint64_t tag) {
            session.rename(name, to_lease(lease), tag);
          },
          Unlocked(), "name"_a, "lease"_a.none(), "tag"_a)
      .def(
          "hurry", [](const Session& session) { session.hurry(kHastyTimeout); }, Unlocked())
      .def("disconnect", &Session::disconnect, Unlocked())
      .def(
          "close", [](const Session& session, bool in_haste) { end(session, in_haste, [&] { session.close(); }); },
          Unlocked())
      .def(
          "detach",
          [](const Session& session, Lease lease, bool in_haste) {
            end(session, in_haste, [&] { session.detach(to_lease(lease)); });
          },
          Unlocked(), "lease"_a.none(), "in_haste"_a);
}

}  // namespace attnd::python
