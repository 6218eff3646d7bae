# The contract's arithmetic in float64. It links nothing, so it cannot share a mistake with the kernels.
add_library(attnd_reference STATIC attention.cc formats.cc random.cc)
attnd_folder(attnd_reference)
target_compile_options(attnd_reference PRIVATE -O3 -fopenmp-simd -fno-trapping-math)
