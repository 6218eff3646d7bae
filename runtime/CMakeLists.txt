attnd_find(spdlog libspdlog-dev)

add_library(attnd_runtime STATIC
  engine.cc engine_state.cc startup.cc validate.cc version.cc
  cache/names.cc cache/page_list.cc cache/page_scales.cc cache/sequence_table.cc cache/shape_cache.cc
  launch/attention.cc launch/cpu_device.cc launch/validate.cc
  plan/attention_plans.cc plan/plan_builder.cc plan/planner.cc
  queue/arena.cc queue/batcher.cc queue/buffer_pool.cc queue/job.cc queue/ring_writer.cc)
attnd_folder(attnd_runtime)
target_link_libraries(attnd_runtime PUBLIC attnd_abi $<BUILD_INTERFACE:attnd_common>
  PRIVATE attnd_kernels spdlog::spdlog Threads::Threads)
set_property(SOURCE version.cc PROPERTY COMPILE_DEFINITIONS ATTND_VERSION="${PROJECT_VERSION}")

if(ATTND_WITH_CUDA)
  target_sources(attnd_runtime PRIVATE launch/cuda_device.cc launch/plan_kernel.cu)
  target_link_libraries(attnd_runtime PRIVATE CUDA::cudart_static)
else()
  target_sources(attnd_runtime PRIVATE launch/no_cuda_device.cc)
endif()
