function(attnd_missing what debian_package)
  message(FATAL_ERROR "attnd needs ${what}, which is missing. On Debian or Ubuntu, install it with\n"
                      "  sudo apt install ${debian_package}\n")
endfunction()

# Like find_package with REQUIRED, but says how to get what is missing.
macro(attnd_find name debian_package)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    attnd_missing(${name} ${debian_package})
  endif()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  attnd_missing("a C++ compiler" g++)
endif()
enable_language(C CXX)
