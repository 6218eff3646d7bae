// --cache-file: the cache of the last clean stop.
//
// PATH exists only while it is current. Once the daemon serves, it becomes PATH.old, which no start restores, and which
// the next clean stop replaces with a new PATH. So a crash brings back nothing stale, and a failed save loses no file.
#pragma once

#include <filesystem>
#include <functional>

#include "attnd/proto/lane/posix.h"
#include "attnd/runtime/engine.h"

namespace attnd::server {

// The file is damaged, or of another shape or version.
struct UnusableFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Its methods throw std::runtime_error, with one line that names the file and the cause.
class CacheFile {
 public:
  // Is called as the bytes pass. What it throws ends the work, and leaves the files as they were.
  using Progress = std::function<void()>;

  // Fails if another daemon has the path, or a save could not write there.
  explicit CacheFile(const std::filesystem::path& path);

  void restore(Engine& engine, const Progress& progress);
  // After all else that can fail a start, and before any call can change what was restored. If it fails, PATH stays.
  void retire() const;
  void save(Engine& engine, const Progress& progress) const;

 private:
  const std::filesystem::path path_;
  const std::filesystem::path old_;
  const lane::FileDescriptor lock_;
  bool is_restored_ = false;
};

}  // namespace attnd::server
