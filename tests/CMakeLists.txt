add_subdirectory(reference)
add_subdirectory(support)

add_subdirectory(unit)
add_subdirectory(engine)
if(ATTND_GRPC)
  add_subdirectory(daemon)
endif()
