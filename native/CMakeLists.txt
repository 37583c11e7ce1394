cmake_minimum_required(VERSION 3.19)
project(vkdelegate VERSION 0.1.0 LANGUAGES C CXX)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)
option(VKDELEGATE_SHARED "Build a shared library, and not a static one" ON)
option(VKDELEGATE_TOOLS "Build vkdelegate-run and the examples" ${is_top_level})
option(VKDELEGATE_UNITY "Compile the library as one file, which takes a third of the time" ON)
option(VKDELEGATE_TESTS "Build the programs that the tests drive" OFF)
if(is_top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT MSVC)
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
endif()

find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

# FlatBuffers and Vulkan are used only as headers, so the host's serve a cross build too. They are copied apart from
# the host's other headers, which would hide the target's.
set(generated ${PROJECT_BINARY_DIR}/generated)
set(on_host PATHS /usr/include /usr/local/include /opt/homebrew/include REQUIRED CMAKE_FIND_ROOT_PATH_BOTH)
find_path(VKDELEGATE_FLATBUFFERS_INCLUDE flatbuffers/flatbuffers.h ${on_host})
find_path(VKDELEGATE_VULKAN_INCLUDE vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include ${on_host})
# The compiler must have the headers' version, which the one that ExecuTorch puts on the path may not.
find_program(VKDELEGATE_FLATC flatc HINTS ${VKDELEGATE_FLATBUFFERS_INCLUDE}/../bin REQUIRED NO_CMAKE_FIND_ROOT_PATH)
file(GLOB folders ${VKDELEGATE_FLATBUFFERS_INCLUDE}/flatbuffers ${VKDELEGATE_VULKAN_INCLUDE}/vulkan
     ${VKDELEGATE_VULKAN_INCLUDE}/vk_video)
foreach(folder ${folders})
  file(REAL_PATH ${folder} folder) # Homebrew's are links
  file(COPY ${folder} DESTINATION ${generated} FILES_MATCHING PATTERN *.h)
endforeach()

set(schemas ${PROJECT_SOURCE_DIR}/../serialization/schemas)
set(schemas ${schemas}/appendix.fbs ${schemas}/payload.fbs ${schemas}/plan.fbs ${PROJECT_SOURCE_DIR}/src/pte.fbs)
list(TRANSFORM schemas REPLACE ".*/(.*)\\.fbs" "${generated}/\\1_generated.h" OUTPUT_VARIABLE schema_headers)
add_custom_command(OUTPUT ${schema_headers} DEPENDS ${schemas}
                   COMMAND ${VKDELEGATE_FLATC} --cpp --gen-object-api --scoped-enums -o ${generated} ${schemas})
add_custom_target(vkdelegate_schemas DEPENDS ${schema_headers})

# All but the C interface, which the backend for ExecuTorch does without.
file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/api\\.cpp$")
add_library(vkdelegate_core OBJECT ${sources})
add_dependencies(vkdelegate_core vkdelegate_schemas)
target_include_directories(vkdelegate_core PUBLIC include src)
target_include_directories(vkdelegate_core SYSTEM PUBLIC ${generated})
set_target_properties(vkdelegate_core PROPERTIES UNITY_BUILD ${VKDELEGATE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
set(system_libraries ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(vkdelegate_core PUBLIC ${system_libraries})
if(NOT MSVC)
  # Only checksums take the host's time, and the rest should be small.
  target_compile_options(vkdelegate_core PRIVATE $<$<CONFIG:Release>:-Os>)
  set(crypto $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},aarch64>:-march=armv8-a+crypto>)
  set_source_files_properties(src/sha256.cpp PROPERTIES COMPILE_OPTIONS "-O2;${crypto}")
endif()

function(add_vkdelegate_library name alias)
  add_library(${name} ${ARGN})
  add_library(vkdelegate::${alias} ALIAS ${name})
  set_target_properties(${name} PROPERTIES EXPORT_NAME ${alias})
  target_sources(${name} PRIVATE $<TARGET_OBJECTS:vkdelegate_core>)
  target_include_directories(${name} PRIVATE include src)
  target_include_directories(${name} SYSTEM PRIVATE ${generated})
  target_link_libraries(${name} PRIVATE ${system_libraries})
  add_dependencies(${name} vkdelegate_core)
  install(TARGETS ${name} EXPORT vkdelegate)
endfunction()

if(VKDELEGATE_SHARED)
  add_vkdelegate_library(vkdelegate vkdelegate SHARED src/api.cpp)
  set_target_properties(vkdelegate PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR} DEFINE_SYMBOL VKD_EXPORTS)
  if(NOT APPLE AND NOT WIN32) # the standard library's templates would be exported too
    file(CONFIGURE OUTPUT exports.map CONTENT "{ global: vkd_*; local: *; };")
    target_link_options(vkdelegate PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)
  endif()
else()
  add_vkdelegate_library(vkdelegate vkdelegate STATIC src/api.cpp)
endif()
target_include_directories(vkdelegate INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# Against ExecuTorch's sources if they are part of this build, or else against its wheel.
if(NOT TARGET executorch_core)
  find_package(executorch CONFIG QUIET)
endif()
if(TARGET executorch_core OR executorch_FOUND)
  # Static, so that it joins the one registry of backends, however ExecuTorch itself is linked.
  add_vkdelegate_library(vkdelegate_executorch executorch STATIC executorch/backend.cpp)
  target_link_options(vkdelegate_executorch INTERFACE
                      LINKER:-u,$<$<PLATFORM_ID:Darwin,iOS>:_>vkd_executorch_is_registered)
  if(TARGET executorch_core)
    target_link_libraries(vkdelegate_executorch PRIVATE $<BUILD_INTERFACE:executorch_core>)
  else()
    target_include_directories(vkdelegate_executorch SYSTEM PUBLIC "$<BUILD_INTERFACE:${EXECUTORCH_INCLUDE_DIRS}>")
    target_compile_definitions(vkdelegate_executorch PUBLIC ${EXECUTORCH_COMPILE_DEFINITIONS})
  endif()
endif()

if(VKDELEGATE_TOOLS OR VKDELEGATE_TESTS)
  add_library(vkdelegate_npy OBJECT tools/npy.cpp)
  target_include_directories(vkdelegate_npy PUBLIC tools)
  target_link_libraries(vkdelegate_npy PUBLIC vkdelegate)
  add_executable(vkdelegate-run tools/run.cpp)
  target_link_libraries(vkdelegate-run PRIVATE vkdelegate_npy)
  target_link_options(vkdelegate-run PRIVATE $<$<BOOL:${MINGW}>:-municode>)
  set_target_properties(vkdelegate-run PROPERTIES
                        INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../${CMAKE_INSTALL_LIBDIR})
  install(TARGETS vkdelegate-run)
  foreach(example classify decode)
    add_executable(${example} examples/${example}.c)
    target_link_libraries(${example} PRIVATE vkdelegate)
  endforeach()
endif()
if(VKDELEGATE_TESTS)
  include(tests/programs.cmake)
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/vkdelegate)
write_basic_package_version_file(vkdelegate-config-version.cmake COMPATIBILITY SameMinorVersion)
configure_file(vkdelegate-config.cmake.in vkdelegate-config.cmake @ONLY)
install(FILES include/vkdelegate.h TYPE INCLUDE)
install(EXPORT vkdelegate NAMESPACE vkdelegate:: FILE vkdelegate-targets.cmake DESTINATION ${package})
install(FILES ${PROJECT_BINARY_DIR}/vkdelegate-config.cmake ${PROJECT_BINARY_DIR}/vkdelegate-config-version.cmake
        DESTINATION ${package})
