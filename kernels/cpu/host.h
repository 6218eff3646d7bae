// What this process may use of its host, and the memory that the CPU backend maps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>

namespace attnd::cpu {

std::string processor_name();

// What the tightest limit on something leaves to this process.
struct Room {
  uint64_t left = std::numeric_limits<uint64_t>::max();
  std::string limit;  // its name, for a message; empty if there is none
};

// These respect the limits of the process's cgroups, v1 or v2, and of every group above them. /proc and /sys are
// looked for under `root`.
uint32_t usable_cores(const std::filesystem::path& root = "/");
uint64_t available_memory(const std::filesystem::path& root = "/");
Room thread_room(const std::filesystem::path& root = "/");

Room file_room();
Room address_room();  // in bytes

// Names the limit that has just kept a thread from starting.
std::string limit_on_threads();

// Zeros that take no memory until they are written.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // For memory that is read all over, where the TLB would set the pace.
  void prefer_huge_pages();
  // Fills a stretch with what is NaN in every format.
  void poison(size_t offset, size_t bytes);

  template <typename T = std::byte>
  T* at(size_t offset = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data_) + offset);
  }
  size_t bytes() const { return bytes_; }

 private:
  void* data_;
  size_t bytes_;
};

}  // namespace attnd::cpu
