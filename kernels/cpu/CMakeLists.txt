attnd_find(hwy libhwy-dev 1.0.3)

add_library(attnd_cpu STATIC
  backend.cc host.cc launcher.cc workers.cc
  attention/attention.cc attention/cache.cc attention/formats.cc attention/slot.cc attention/tile.cc)
target_link_libraries(attnd_cpu PUBLIC attnd_abi PRIVATE hwy::hwy Threads::Threads)
# The register blocks need their loops unrolled, and the format conversions theirs vectorised.
target_compile_options(attnd_cpu PRIVATE $<$<CONFIG:Release>:-O3> -fno-trapping-math)
# SVE's vectors have no size, so they cannot go in the arrays that hold a register block.
target_compile_definitions(attnd_cpu PRIVATE "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
