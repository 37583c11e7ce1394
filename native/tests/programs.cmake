# What tests/native drives. These are not installed.
add_executable(replay tests/replay.cpp)
target_link_libraries(replay PRIVATE vkdelegate_npy)

if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT CMAKE_CROSSCOMPILING)
  add_library(faulty_loader MODULE tests/faulty_loader.cpp)
  target_include_directories(faulty_loader SYSTEM PRIVATE ${generated})
  target_link_libraries(faulty_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(faulty_loader PROPERTIES OUTPUT_NAME vulkan SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY faulty)
endif()

if(TARGET vkdelegate_executorch)
  add_executable(executorch_app tests/executorch_app.cpp)
  target_link_libraries(executorch_app PRIVATE vkdelegate::executorch vkdelegate_npy ${EXECUTORCH_LIBRARIES})
endif()

if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(fuzz tests/fuzz.cpp)
  target_link_libraries(fuzz PRIVATE vkdelegate_core)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
