#include "attnd/kernels/cuda/launched/launcher.h"

#include <cuda.h>

#include <algorithm>

#include "attnd/kernels/cuda/choose_kernel.h"

namespace attnd::cuda {
namespace {

Kernel launched_kernel_of(const abi::PoolLayout& layout) {
  return choose_kernel(
      layout, []<DType kCache, bool kPacked, uint32_t kDim>() { return launched_kernel_for<kCache, kPacked, kDim>(); });
}

// With the most padding that any format gives it.
uint32_t value_width(const abi::PoolLayout& layout) { return layout.in_format(DType::kFP8, false).width(abi::kValue); }

size_t with_dry_runs(uint32_t partials) { return size_t{partials} + kMostBlocks * kDryRunPartials; }

}  // namespace

abi::Geometry Launcher::geometry(int gpu, const abi::PoolLayout& layout) {
  return geometry_of(launched_kernel_of(layout), layout, usable_gpu(gpu).multiProcessorCount);
}

Launcher::Launcher(const abi::PoolLayout& layout, abi::Geometry geometry, uint32_t partials, abi::PlanHeader* plan,
                   abi::Fault* fault, cudaStream_t stream)
    : sums_(allocate_on_device<float>(with_dry_runs(partials) * abi::padded(layout.head_dim), "partial results")),
      denominators_(allocate_on_device<Denominator>(with_dry_runs(partials), "partial results")),
      folds_(allocate_on_device<float>(geometry.blocks * fold_floats(value_width(layout)), "partial results")),
      counters_(allocate_on_device<Counters>(1, "counters")) {
  const auto fill = [&](void* data, int byte, size_t bytes) {
    check(cudaMemsetAsync(data, byte, bytes, stream), "clear GPU memory");
  };
  fill(sums_.get(), kUnwritten & 0xFF, sizeof(float) * with_dry_runs(partials) * value_width(layout));
  fill(denominators_.get(), kUnwritten & 0xFF, sizeof(Denominator) * with_dry_runs(partials));
  fill(counters_.get(), 0, sizeof(Counters));

  // This also loads the kernels, which at a first launch would wait for all that the GPU runs.
  constexpr abi::CacheFormat kFormats[] = {{DType::kBF16}, {DType::kBF16, true}, {DType::kF16}, {DType::kFP8}};
  for (const abi::CacheFormat cache : kFormats) {
    const Kernel kernel = launched_kernel_of(layout.in_format(cache.dtype, cache.packed));
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
          "load the kernel");
  }
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode_map_, 12000, cudaEnableDefault),
        "find the driver's tensor maps");

  blank_.layout = layout;
  blank_.geometry = geometry;
  blank_.arena = reinterpret_cast<std::byte*>(plan);
  blank_.scratch = {sums_.get(), denominators_.get(), folds_.get()};
  blank_.tickets = &counters_->tickets;
  blank_.counters = counters_.get();
  blank_.planned_partials = partials;
  blank_.fault = fault;
}

// The box must land in the order of abi::swizzled_offset: 128 bytes, 8 slots, column blocks, and groups of 8 slots.
// With the page, that is all five dimensions, so a head is an offset along the first. FP8 lands plain, in one column
// block.
bool Launcher::describe(const abi::Views& views, abi::Side side, DType cache, TensorMap& map) const {
  const abi::PoolLayout layout = blank_.layout.in_format(cache, false);
  const uint32_t dim = layout.dim(side);
  const abi::CacheView& view = views.cache[side];
  const bool is_plain = cache == DType::kFP8;
  const uint32_t width = is_plain ? dim : 64;
  const uint64_t elements = (layout.kv_heads - 1) * view.head_stride / size_of(cache) + width;
  if (layout.page_size() < kShortestRun || dim != layout.width(side) || elements > INT32_MAX) return false;

  const cuuint64_t sizes[] = {elements, 8, dim / width, layout.page_size() / 8, views.pages};
  const cuuint64_t strides[] = {view.slot_stride, 128, uint64_t{8} * view.slot_stride, view.page_stride};
  const cuuint32_t box[] = {width, 8, dim / width, std::min(layout.page_size(), kLongestRun) / 8, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode_map_)(
      reinterpret_cast<CUtensorMap*>(&map), is_plain ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      5, view.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      is_plain ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("cannot make a tensor map of the cache: error " + std::to_string(result));
  return true;
}

void Launcher::run(const abi::Views& views, const abi::StepArgs& step, abi::CacheFormat cache,
                   cudaStream_t stream) const {
  ViewLaunch launch = blank_;
  launch.layout = blank_.layout.in_format(cache.dtype, cache.packed);
  launch.views = views;
  launch.step = step;
  launch.has_maps = !cache.packed && describe(views, abi::kKey, cache.dtype, launch.maps[abi::kKey]) &&
                    (launch.layout.latent || describe(views, abi::kValue, cache.dtype, launch.maps[abi::kValue]));
  const Kernel kernel = launched_kernel_of(launch.layout);
  void* arguments[] = {&launch};
  check(
      cudaLaunchKernel(kernel.function, launch.geometry.blocks, kernel.threads, arguments, kernel.shared_bytes, stream),
      "launch the kernel");
}

}  // namespace attnd::cuda
