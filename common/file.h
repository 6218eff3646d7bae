// Files of saved caches, as a sink and a source of bytes. Failures are thrown as std::system_error.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>
#include <span>
#include <system_error>

namespace attnd {

class OpenFile {
 public:
  OpenFile(const std::filesystem::path& path, int flags)
      : path_(path), number_(check(::open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR), "open")) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { ::close(number_); }

  // Returns how many bytes it has read, which is 0 only at the end.
  size_t read(std::span<std::byte> bytes) const {
    return check(TEMP_FAILURE_RETRY(::read(number_, bytes.data(), bytes.size())), "read");
  }

  void write(std::span<const std::byte> bytes) const {
    while (!bytes.empty())
      bytes = bytes.subspan(check(TEMP_FAILURE_RETRY(::write(number_, bytes.data(), bytes.size())), "write"));
  }

  // Starts what has been written on its way to the disk, and waits for it to be there.
  void start_sync() const { ::sync_file_range(number_, 0, 0, SYNC_FILE_RANGE_WRITE); }
  void sync() const { check(::fsync(number_), "write"); }

  // Until it is closed.
  void lock() const { check(TEMP_FAILURE_RETRY(::flock(number_, LOCK_EX)), "lock"); }
  bool is_still_at_its_path() const {
    struct stat own = {};
    struct stat there = {};
    check(::fstat(number_, &own), "examine");
    return ::lstat(path_.c_str(), &there) == 0 && own.st_dev == there.st_dev && own.st_ino == there.st_ino;
  }

 private:
  ssize_t check(ssize_t result, const char* verb) const {
    if (result >= 0) return result;
    const int cause = errno;
    throw std::system_error(cause, std::generic_category(), std::string("cannot ") + verb + " " + path_.string());
  }

  std::filesystem::path path_;
  int number_;
};

// A file that only its owner can read, and that takes the place of an older one once all of it is on the disk.
//
// Until then it is PATH.partial. Its writer holds a lock on that, so that the next can tell whether it has died.
class ReplacingFile {
 public:
  explicit ReplacingFile(const std::filesystem::path& path)
      : path_(std::filesystem::weakly_canonical(std::filesystem::absolute(path))),
        partial_(path_.string() + ".partial") {
    if (std::filesystem::exists(path_) && !std::filesystem::is_regular_file(path_)) {
      throw std::system_error(std::make_error_code(std::errc::invalid_argument),
                              path_.string() + " is not a regular file");
    }
    while (!file_ || !file_->is_still_at_its_path()) {
      const bool is_new = !std::filesystem::exists(std::filesystem::symlink_status(partial_));
      try {
        file_.emplace(partial_, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | (is_new ? O_CREAT | O_EXCL : 0));
      } catch (const std::system_error& error) {
        if (error.code() == (is_new ? std::errc::file_exists : std::errc::no_such_file_or_directory)) continue;
        throw;
      }
      file_->lock();
      if (!is_new && file_->is_still_at_its_path()) std::filesystem::remove(partial_);
    }
  }
  ReplacingFile(const ReplacingFile&) = delete;
  ReplacingFile& operator=(const ReplacingFile&) = delete;
  ~ReplacingFile() {
    if (!is_committed_) ::unlink(partial_.c_str());
  }

  void write(std::span<const std::byte> bytes) const {
    file_->write(bytes);
    file_->start_sync();
  }

  void commit() {
    file_->sync();
    std::filesystem::rename(partial_, path_);
    is_committed_ = true;
    OpenFile(path_.parent_path(), O_RDONLY | O_DIRECTORY).sync();
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::optional<OpenFile> file_;
  bool is_committed_ = false;
};

}  // namespace attnd
