# What `cmake --install` copies, and the package that `find_package(attnd)` loads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnd)
set(components)

# Makes the target attnd_<name> into attnd::<name>, a component of the package. HEADERS are its public ones. The libraries
# are static, so the targets that it LINKS are installed too, and the packages that it NEEDS are found again.
function(attnd_component name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LINKS;NEEDS")
  add_library(attnd::${name} ALIAS attnd_${name})
  target_compile_features(attnd_${name} INTERFACE cxx_std_20)
  set_property(TARGET attnd_${name} PROPERTY EXPORT_NAME ${name})
  foreach(target IN LISTS arg_LINKS)
    string(REPLACE attnd_ internal_ exported ${target})
    set_property(TARGET ${target} PROPERTY EXPORT_NAME ${exported})
  endforeach()
  install(TARGETS attnd_${name} ${arg_LINKS} EXPORT ${name}
    ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/attnd
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT ${name} NAMESPACE attnd:: FILE attnd-${name}.cmake DESTINATION ${package_folder})
  foreach(header IN LISTS arg_HEADERS)
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/attnd/${folder})
  endforeach()
  set(components ${components} ${name} PARENT_SCOPE)
  set(${name}_needs ${arg_NEEDS} PARENT_SCOPE)
endfunction()

if(ATTND_WITH_CUDA)
  set(cuda_toolkit "CUDAToolkit ${CUDAToolkit_VERSION_MAJOR} EXACT")
endif()
attnd_component(runtime
  HEADERS common/fork_guard.h common/reason.h kernels/abi/dtype.h kernels/abi/page.h kernels/abi/timeline.h kernels/memory.h
          runtime/buffer.h runtime/config.h runtime/engine.h runtime/launch/attention.h runtime/result.h runtime/step.h
  LINKS attnd_abi attnd_cpu attnd_cuda attnd_kernels
  NEEDS Threads hwy spdlog ${cuda_toolkit})

if(ATTND_GRPC)
  attnd_component(client
    HEADERS client/client.h client/errors.h client/layers.h client/tensor.h common/reason.h
    LINKS attnd_channel attnd_lane attnd_lane_link attnd_proto
    NEEDS Threads OpenSSL Protobuf gRPC)
  install(FILES ${PROJECT_BINARY_DIR}/include/attnd_proto/attnd/proto/attention.pb.h
    DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/attnd/proto)
endif()
if(ATTND_PROGRAMS)
  install(TARGETS attnd attnctl)
endif()

configure_file(cmake/attnd-config.cmake.in package-files/attnd-config.cmake @ONLY)
write_basic_package_version_file(package-files/attnd-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package-files/ DESTINATION ${package_folder})

install(FILES LICENSE TYPE DOC COMPONENT data)
install(FILES deploy/monitoring/alerts.yml deploy/monitoring/dashboard.json deploy/systemd/attnd.service
              proto/attention.proto
  DESTINATION ${CMAKE_INSTALL_DATADIR}/attnd COMPONENT data)
