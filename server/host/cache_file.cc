#include "attnd/server/host/cache_file.h"

#include <spdlog/spdlog.h>

#include "attnd/common/file.h"
#include "attnd/server/base/quote.h"

namespace attnd::server {
namespace {

namespace fs = std::filesystem;

// The file stays, since removing it would let two daemons lock two files.
lane::FileDescriptor take_lock(const fs::path& path) {
  const std::string name = path.string() + ".lock";
  lane::FileDescriptor file(
      open(name.c_str(), O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, S_IRUSR | S_IWUSR));
  lane::require(file.get() >= 0, "write beside --cache-file " + quote(path.string()));
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) return file;
  lane::require(errno == EWOULDBLOCK, "lock " + quote(name));
  throw std::runtime_error(fmt::format("another daemon is using --cache-file {}", quote(path.string())));
}

std::string summary_of(const Contents& contents) {
  return fmt::format("{} names, {} sequences and {} published pages, in {:.1f} MiB", contents.names, contents.sequences,
                     contents.published_pages, static_cast<double>(contents.bytes) / 0x1p20);
}

}  // namespace

CacheFile::CacheFile(const fs::path& path)
    : path_(fs::weakly_canonical(fs::absolute(path))), old_(path_.string() + ".old"), lock_(take_lock(path_)) {
  const ReplacingFile trial(path_);  // which also removes what a killed save has left
}

void CacheFile::restore(Engine& engine, const Progress& progress) {
  const std::string name = quote(path_.string());
  if (!fs::exists(path_)) {
    if (!fs::exists(old_)) return spdlog::info("there is no {}, so the cache starts empty", name);
    return spdlog::warn(
        "the last run ended without saving {}, so the cache starts empty; {} has what an earlier run saved, and stays "
        "until the next clean stop",
        name, quote(old_.string()));
  }
  const auto age =
      std::chrono::floor<std::chrono::seconds>(fs::file_time_type::clock::now() - fs::last_write_time(path_));
  spdlog::info("restoring {}, which was saved {} s ago", name, age.count());
  const OpenFile file(path_, O_RDONLY);
  Result<Contents> restored = engine.restore([&](std::span<std::byte> bytes) {
    progress();
    return file.read(bytes);
  });
  if (!restored.ok()) {
    const std::string cause =
        fmt::format("cannot restore --cache-file {}: {}. To start with an empty cache, move it away", name,
                    restored.refusal().message);
    if (restored.refusal().reason == Reason::kNoPages) throw std::runtime_error(cause);  // the GPU may have more later
    throw UnusableFile(cause);
  }
  is_restored_ = true;
  spdlog::info("restored {}", summary_of(restored.value()));
}

void CacheFile::retire() const {
  if (!is_restored_) return;
  const OpenFile folder(path_.parent_path(), O_RDONLY | O_DIRECTORY);
  fs::rename(path_, old_);
  try {
    folder.sync();
  } catch (const std::system_error&) {
    fs::rename(old_, path_);
    throw;
  }
}

void CacheFile::save(Engine& engine, const Progress& progress) const try {
  spdlog::info("saving the cache to {}", quote(path_.string()));
  ReplacingFile file(path_);
  const Sink sink = [&](std::span<const std::byte> bytes) {
    progress();
    file.write(bytes);
  };
  const Contents contents = engine.save(sink).value();
  progress();
  file.commit();
  std::error_code ignored;  // the next start replaces it
  fs::remove(old_, ignored);
  spdlog::info("saved {}", summary_of(contents));
} catch (const std::exception& error) {
  throw std::runtime_error(fmt::format("the cache was not saved to --cache-file: {}", error.what()));
}

}  // namespace attnd::server
