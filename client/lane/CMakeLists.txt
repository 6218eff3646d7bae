add_library(attnd_lane_link STATIC link.cc)
attnd_folder(attnd_lane_link)
target_link_libraries(attnd_lane_link PUBLIC attnd_lane)
