# Catch2, the tests' `main`, and the choice of backend.
find_package(Catch2 REQUIRED)

set(ATTND_SKIPPED 77 CACHE INTERNAL "The exit code of a test program that could not run")

add_library(attnd_test_support STATIC main.cc)
attnd_folder(attnd_test_support)
target_link_libraries(attnd_test_support PUBLIC Catch2::Catch2 attnd_reference PRIVATE attnd_cuda)
target_compile_definitions(attnd_test_support
  PUBLIC ATTND_CATCH_VERSION=${Catch2_VERSION_MAJOR}
  PRIVATE ATTND_SKIPPED=${ATTND_SKIPPED})
target_compile_options(attnd_test_support PRIVATE -Og) # Catch2 2 is compiled here, which is slow otherwise

# Registers a program that links attnd_test_support with CTest, as <target>.cpu and <target>.cuda.
function(attnd_test_each_backend target)
  foreach(backend cpu cuda)
    add_test(NAME ${target}.${backend} COMMAND ${target})
    set_tests_properties(${target}.${backend} PROPERTIES
      ENVIRONMENT ATTND_BACKEND=${backend} LABELS ${backend} RESOURCE_LOCK ${backend}
      SKIP_RETURN_CODE ${ATTND_SKIPPED} TIMEOUT 900)
  endforeach()
endfunction()
