attnd_find(spdlog libspdlog-dev)
find_path(ATTND_XXHASH_FOLDER xxhash.h)
if(NOT ATTND_XXHASH_FOLDER)
  attnd_missing(xxHash libxxhash-dev)
endif()

add_library(attnd_runtime STATIC
  engine.cc engine_state.cc startup.cc validate.cc version.cc
  cache/layer_groups.cc cache/names.cc cache/page_allocator.cc cache/page_list.cc cache/page_scales.cc
  cache/page_store.cc cache/sequence_steps.cc cache/sequence_storage.cc cache/sequence_table.cc cache/shape_cache.cc
  cache/stored_pages.cc
  launch/attention.cc launch/cpu_device.cc launch/validate.cc
  plan/attention_plans.cc plan/plan_builder.cc plan/planner.cc
  queue/arena.cc queue/batcher.cc queue/buffer_pool.cc queue/copy_pacer.cc queue/job.cc queue/page_copier.cc
  queue/ring_writer.cc
  save/pages.cc save/reader.cc save/records.cc save/restore.cc save/save.cc)
attnd_folder(attnd_runtime)
target_link_libraries(attnd_runtime PUBLIC attnd_abi $<BUILD_INTERFACE:attnd_common>
  PRIVATE attnd_kernels spdlog::spdlog Threads::Threads)
target_include_directories(attnd_runtime SYSTEM PRIVATE ${ATTND_XXHASH_FOLDER})
target_compile_definitions(attnd_runtime PRIVATE XXH_INLINE_ALL) # so there is no library to link
set_property(SOURCE version.cc PROPERTY COMPILE_DEFINITIONS ATTND_VERSION="${PROJECT_VERSION}")

if(ATTND_WITH_CUDA)
  target_sources(attnd_runtime PRIVATE launch/cuda_device.cc launch/plan_kernel.cu)
  target_link_libraries(attnd_runtime PRIVATE CUDA::cudart_static)
else()
  target_sources(attnd_runtime PRIVATE launch/no_cuda_device.cc)
endif()
