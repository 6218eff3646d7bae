if(NOT ATTND_WITH_CUDA)
  add_library(attnd_cuda STATIC absent.cc)
  target_link_libraries(attnd_cuda PUBLIC attnd_abi)
  return()
endif()

option(ATTND_PLAIN_BARRIERS "Build slower kernels that racecheck and synccheck can follow" OFF)

add_library(attnd_cuda STATIC backend.cc launched/launcher.cc)
target_link_libraries(attnd_cuda PUBLIC attnd_abi PRIVATE CUDA::cudart_static)

function(attnd_add_kernel kernel folder cache packed dim timeline)
  add_library(${kernel} OBJECT ${folder}/kernel.cu)
  target_link_libraries(${kernel} PRIVATE attnd_abi)
  target_compile_definitions(${kernel} PRIVATE ATTND_CACHE=k${cache} ATTND_PACKED=${packed} ATTND_DIM=${dim}
                                               ATTND_TIMELINE=${timeline}
                                               ATTND_PLAIN_BARRIERS=$<BOOL:${ATTND_PLAIN_BARRIERS}>)
  target_compile_options(${kernel} PRIVATE -Xptxas=-v --compress-mode=size)
  set_property(TARGET ${kernel}
    PROPERTY CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/cmake/strict-ptxas ${CMAKE_CUDA_COMPILER_LAUNCHER})
  target_sources(attnd_cuda PRIVATE $<TARGET_OBJECTS:${kernel}>)
endfunction()

foreach(folder resident launched)
  foreach(dim 64 128 256)
    foreach(cache BF16 F16 FP8)
      attnd_add_kernel(attnd_${folder}_${cache}_${dim} ${folder} ${cache} false ${dim} false)
    endforeach()
    attnd_add_kernel(attnd_${folder}_packed_${dim} ${folder} BF16 true ${dim} false)
  endforeach()
  foreach(dim 192 512 576)
    foreach(cache BF16 F16)
      attnd_add_kernel(attnd_${folder}_${cache}_${dim} ${folder} ${cache} false ${dim} false)
    endforeach()
  endforeach()
endforeach()
attnd_add_kernel(attnd_resident_with_timeline resident BF16 false 128 true)
