attnd_find(spdlog libspdlog-dev)

add_library(attnd_runtime STATIC
  arena.cc batcher.cc buffer_pool.cc dealing.cc engine.cc families.cc job.cc names.cc page_scales.cc plan_builder.cc
  planner.cc producer.cc sequences.cc shape.cc startup.cc validate.cc version.cc)
attnd_folder(attnd_runtime)
target_link_libraries(attnd_runtime PUBLIC attnd_abi $<BUILD_INTERFACE:attnd_common>
  PRIVATE attnd_kernels spdlog::spdlog Threads::Threads)
set_property(SOURCE version.cc PROPERTY COMPILE_DEFINITIONS ATTND_VERSION="${PROJECT_VERSION}")
