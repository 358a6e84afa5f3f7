cmake_minimum_required(VERSION 3.22)
project(trt_fmha_plugin LANGUAGES CXX)

set(TENSORRT_ROOT "" CACHE PATH "Use this TensorRT's headers instead of plugin_src/tensorrt/api.h")
set(TRT_FMHA_NVCC "" CACHE FILEPATH "The nvcc that compiles the kernels (default: search)")
option(TRT_FMHA_WERROR "Treat C++ warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# CUDA only makes the embedded images; nothing links to it. The compiler from PyPI comes first.
# PyPI's CUDA 12 has no nvcc, so its ptxas stands for it: see cubins/toolkit.py.
set(nvcc "${TRT_FMHA_NVCC}")
if(NOT nvcc)
  set(nvcc "$ENV{TRT_FMHA_NVCC}")
endif()
if(NOT nvcc)
  unset(nvcc)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*(p + '/nvidia' for p in sys.path if p), sep=';', end='')"
    OUTPUT_VARIABLE wheels)
  if(NOT "$ENV{TRT_FMHA_CUDA}" STREQUAL "12")
    find_program(nvcc nvcc PATHS ${wheels} PATH_SUFFIXES cu13/bin NO_DEFAULT_PATH NO_CACHE)
  endif()
  # Under pip, pyproject.toml has chosen. Elsewhere these wheels may be there for another package.
  if(SKBUILD OR "$ENV{TRT_FMHA_CUDA}" STREQUAL "12")
    find_program(nvcc ptxas PATHS ${wheels} PATH_SUFFIXES cuda_nvcc/bin NO_DEFAULT_PATH NO_CACHE)
  endif()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT nvcc)
  message(FATAL_ERROR "nvcc was not found: name one of CUDA 12 or 13 in TRT_FMHA_NVCC, "
                      "or install with pip, which brings a compiler")
endif()

if(nvcc MATCHES "^(.*)/cuda_nvcc/bin/ptxas$")
  set(cuda_headers "${CMAKE_MATCH_1}/cuda_runtime/include")
else()
  # nvcc may be a link or a wrapper, so it is asked where its headers are.
  execute_process(COMMAND "${nvcc}" --dryrun -E -x cu /dev/null
                  RESULT_VARIABLE status ERROR_VARIABLE nvcc_plan OUTPUT_QUIET)
  if(status)
    message(FATAL_ERROR "${nvcc} does not run (${status}): name an nvcc in TRT_FMHA_NVCC\n${nvcc_plan}")
  endif()
  string(REGEX MATCH "INCLUDES=\"-I([^\"]+)\"" _ "${nvcc_plan}")
  set(cuda_headers "${CMAKE_MATCH_1}")
endif()
# cuda.h is the same for every CPU, so a cross build takes it from outside its sysroot too.
find_path(cuda_include cuda.h HINTS "${cuda_headers}" NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
message(STATUS "Kernels are compiled by ${nvcc}")

set(variants_source "${PROJECT_BINARY_DIR}/cubins/variants.cpp")
add_custom_target(cubins
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cubins/build.py"
          --nvcc "${nvcc}" --processor "${CMAKE_SYSTEM_PROCESSOR}" --out "${PROJECT_BINARY_DIR}/cubins"
  BYPRODUCTS "${variants_source}"
  COMMENT "Compiling the kernels"
  VERBATIM)

# -S keeps out every installed package, an earlier copy of this one included.
set(generated "${PROJECT_BINARY_DIR}/generated")
add_custom_target(operator_tables
  COMMAND "${Python_EXECUTABLE}" -B -E -S -m scripts.operator_header "${generated}/operator_tables.h"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  BYPRODUCTS "${generated}/operator_tables.h"
  COMMENT "Generating the operators' tables"
  VERBATIM)

function(add_fmha_library name)
  set(exports "${PROJECT_SOURCE_DIR}/plugin_src/exports.map")
  add_library(${name} SHARED ${ARGN})
  target_include_directories(${name} PRIVATE plugin_src)
  target_include_directories(${name} SYSTEM PRIVATE "${cuda_include}")
  if(TENSORRT_ROOT)
    target_include_directories(${name} SYSTEM PRIVATE "${TENSORRT_ROOT}/include")
    target_compile_definitions(${name} PRIVATE FMHA_OFFICIAL_HEADERS)
  endif()
  target_compile_options(${name} PRIVATE -Wall -Wextra $<$<BOOL:${TRT_FMHA_WERROR}>:-Werror>)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
  target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}" LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS "${exports}")
  install(TARGETS ${name})
endfunction()

file(GLOB plugin_sources CONFIGURE_DEPENDS plugin_src/dispatch/*.cpp plugin_src/tensorrt/*.cpp)
list(FILTER plugin_sources EXCLUDE REGEX "/companion\\.cpp$")
add_fmha_library(trt_fmha_plugin ${plugin_sources} "${variants_source}")
target_include_directories(trt_fmha_plugin PRIVATE "${generated}")
add_dependencies(trt_fmha_plugin cubins operator_tables)

add_fmha_library(trt_fmha_register plugin_src/tensorrt/companion.cpp)
target_compile_definitions(trt_fmha_register
  PRIVATE FMHA_MAIN_LIBRARY="$<TARGET_FILE_NAME:trt_fmha_plugin>")

file(GLOB host_sources CONFIGURE_DEPENDS plugin_src/host/*.cpp)
add_fmha_library(trt_fmha_host ${host_sources})
