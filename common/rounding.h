#pragma once

namespace attnd {

template <typename T, typename U>
constexpr T divide_up(T value, U divisor) {
  return static_cast<T>(value / divisor + (value % divisor != 0));
}

template <typename T, typename U>
constexpr T round_up(T value, U multiple) {
  return static_cast<T>(divide_up(value, multiple) * multiple);
}

}  // namespace attnd
