// Owners of the CUDA runtime's resources, and its errors as exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace attnd::cuda {

inline void check(cudaError_t error, const std::string& doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the process's next check of it would report this one
  throw std::runtime_error("cannot " + doing + ": " + cudaGetErrorString(error));
}

// attnd's CUDA calls are made within one of these, on threads that are often the caller's. It directs them to attnd's
// GPU, and keeps them from invalidating a graph that some thread is capturing. Then it puts the thread back as it was.
class GpuScope {
 public:
  explicit GpuScope(int gpu) : gpu_(gpu) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    cudaGetDevice(&callers_gpu_);
    if (callers_gpu_ != gpu_) cudaSetDevice(gpu_);
  }
  GpuScope(const GpuScope&) = delete;
  GpuScope& operator=(const GpuScope&) = delete;
  ~GpuScope() {
    if (callers_gpu_ != gpu_) cudaSetDevice(callers_gpu_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  int gpu_;
  int callers_gpu_ = gpu_;
};

inline int current_gpu() {
  int gpu = 0;
  cudaGetDevice(&gpu);
  return gpu;
}

// Throws, saying why, unless the kernels can run on it.
inline cudaDeviceProp usable_gpu(int index) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    throw std::runtime_error("there is no NVIDIA driver");
  }
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, index), index == 0 ? "find a GPU" : "find GPU " + std::to_string(index));
  if (gpu.major != 9 || gpu.minor != 0) {
    throw std::runtime_error(std::string(gpu.name) + " has compute capability " + std::to_string(gpu.major) + "." +
                             std::to_string(gpu.minor) + ", but the kernel needs 9.0 (Hopper)");
  }
  return gpu;
}

template <auto kRelease>
struct Releaser {
  void operator()(auto* resource) const {
    const GpuScope scope(gpu);
    kRelease(resource);
  }

  int gpu = current_gpu();  // when the resource was made
};

using Stream = std::unique_ptr<CUstream_st, Releaser<cudaStreamDestroy>>;
// Freeing either of these waits for the kernel to leave.
template <typename T>
using OnDevice = std::unique_ptr<T, Releaser<cudaFree>>;
template <typename T>
using Mapped = std::unique_ptr<T, Releaser<cudaFreeHost>>;

// One that the default stream does not wait for.
inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a CUDA stream");
  return Stream(stream);
}

// What is put in `later` from now on waits for what is in `earlier` now.
inline void order_streams(cudaStream_t earlier, cudaStream_t later) {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "create a CUDA event");
  const std::unique_ptr<CUevent_st, Releaser<cudaEventDestroy>> event(made);
  check(cudaEventRecord(event.get(), earlier), "order two streams");
  check(cudaStreamWaitEvent(later, event.get()), "order two streams");
}

inline std::string mebibytes(size_t bytes) { return std::to_string((bytes + (1 << 20) - 1) >> 20) + " MiB"; }

template <typename T>
OnDevice<T> allocate_on_device(size_t count, const std::string& purpose) {
  void* data = nullptr;
  const size_t bytes = count * sizeof(T);
  check(cudaMalloc(&data, bytes), "allocate " + mebibytes(bytes) + " of GPU memory for " + purpose);
  return OnDevice<T>(static_cast<T*>(data));
}

// The GPU sees it at the same address.
template <typename T>
Mapped<T> allocate_mapped(size_t count) {
  void* data = nullptr;
  const size_t bytes = count * sizeof(T);
  check(cudaHostAlloc(&data, bytes, cudaHostAllocMapped), "pin " + mebibytes(bytes) + " of host memory");
  return Mapped<T>(static_cast<T*>(data));
}

}  // namespace attnd::cuda
