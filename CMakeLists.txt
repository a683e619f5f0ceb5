cmake_minimum_required(VERSION 3.18)
project(sparse_jit LANGUAGES CXX)

# The headers must be the oldest supported jaxlib's, which pyproject.toml pins for the build:
# a handler built against newer ones breaks the whole CPU backend of an older jaxlib.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(FATAL_ERROR "Building sparse-jit needs Python's headers. On Debian, install python3-dev.")
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE JAXLIB_MISSING)
if(JAXLIB_MISSING)
  message(FATAL_ERROR "Building sparse-jit needs jaxlib's headers. Install it with pip.")
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('cmeel-eigen').locate_file(''))"
  OUTPUT_VARIABLE EIGEN_DIR OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE EIGEN_MISSING)
if(EIGEN_MISSING)
  message(FATAL_ERROR "Building sparse-jit needs Eigen's headers. Install cmeel-eigen with pip.")
endif()

find_package(Threads REQUIRED)
add_library(sparse_jit_runtime MODULE
  python/sparse_jit/runtime/index_ops.cc
  python/sparse_jit/runtime/kernel_call.cc
  python/sparse_jit/runtime/shortcut.cc
  python/sparse_jit/runtime/store.cc)
target_link_libraries(sparse_jit_runtime PRIVATE Python::Module)

add_library(sparse_jit_solves MODULE python/sparse_jit/runtime/solves/solves.cc)
target_include_directories(sparse_jit_solves SYSTEM PRIVATE "${EIGEN_DIR}/cmeel.prefix/include/eigen3")

foreach(target sparse_jit_runtime sparse_jit_solves)
  target_include_directories(${target} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_options(${target} PRIVATE -Wall -Wno-return-type)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
  install(TARGETS ${target} LIBRARY DESTINATION sparse_jit/runtime)
endforeach()
