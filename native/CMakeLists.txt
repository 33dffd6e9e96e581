cmake_minimum_required(VERSION 3.20)
project(firstword LANGUAGES CXX)

option(FIRSTWORD_EMULATE_AVX512 "Run the AVX-512 kernels through SIMDe, to test them" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(core STATIC
  attention.cpp packing.cpp projector.cpp sampler.cpp thread_pool.cpp transformer.cpp
  kernels/available.cpp kernels/reference.cpp)
target_include_directories(core PUBLIC .)
target_link_libraries(core PUBLIC Threads::Threads)
# A multiply and an add are fused only where the source says so. Left to the compiler, a token could
# round differently in a full tile than in a remainder, and replies would depend on their batch.
target_compile_options(core PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)

function(add_instruction_set source)
  target_sources(core PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(simd/avx2.cpp -mavx2 -mfma)
  if(FIRSTWORD_EMULATE_AVX512)
    target_compile_definitions(core PRIVATE FIRSTWORD_EMULATE_AVX512)
    add_instruction_set(simd/avx512.cpp -mavx2 -mfma -Wno-psabi)
  else()
    # GCC 12 warns of its own intrinsics' undefined lanes.
    add_instruction_set(simd/avx512.cpp -mavx512f -mavx512bw -mavx512vnni -mfma -Wno-uninitialized
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(simd/neon.cpp -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOSTRIP bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION firstword/serving/backends/cpu)
else()
  file(GLOB tests CONFIGURE_DEPENDS tests/*.cpp)
  add_executable(native_tests ${tests})
  target_link_libraries(native_tests PRIVATE core)
endif()
