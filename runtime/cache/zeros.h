#pragma once

#include <cstdlib>
#include <memory>
#include <stdexcept>

namespace attnd {

// An array that starts as zeros, takes memory only where it is written, and never pauses a call to grow.
template <typename T>
class Zeros {
 public:
  explicit Zeros(size_t count) : values_(static_cast<T*>(std::calloc(count + 1, sizeof(T)))) {
    if (!values_) throw std::runtime_error("there is too little memory to keep track of the cache's pages");
  }

  T& operator[](size_t index) { return values_.get()[index]; }
  const T& operator[](size_t index) const { return values_.get()[index]; }

 private:
  struct Free {
    void operator()(T* values) const { std::free(values); }
  };

  std::unique_ptr<T, Free> values_;
};

}  // namespace attnd
