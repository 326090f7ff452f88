cmake_minimum_required(VERSION 3.21)
project(comm_lib_examples C)

set(checkout_headers "${PROJECT_SOURCE_DIR}/../nccl/include")
if(NOT DEFINED NCCL_LIBRARY AND NOT EXISTS "${checkout_headers}/nccl.h")
  set(outside_checkout ON)
endif()
option(USE_INSTALLED "Find an installed comm-lib, and not the checkout's" ${outside_checkout})

if(USE_INSTALLED)
  find_package(comm-lib 0.1 CONFIG REQUIRED)
else()
  set(NCCL_LIBRARY "${PROJECT_SOURCE_DIR}/../../target/release/libnccl.so"
      CACHE FILEPATH "The library that the examples run on")
  if(NOT EXISTS "${NCCL_LIBRARY}")
    message(FATAL_ERROR "${NCCL_LIBRARY} is missing: run `cargo build --release --workspace`")
  endif()

  # The loader looks for the SONAME, which cargo does not write.
  file(CREATE_LINK "${NCCL_LIBRARY}" "${PROJECT_BINARY_DIR}/libnccl.so.2" SYMBOLIC)

  add_library(nccl INTERFACE)
  target_include_directories(nccl INTERFACE "${checkout_headers}")
  target_link_libraries(nccl INTERFACE "${PROJECT_BINARY_DIR}/libnccl.so.2")
  add_library(comm-lib::nccl ALIAS nccl)
endif()

set(CMAKE_C_STANDARD 11)
find_package(Threads REQUIRED)

function(example name)
  add_executable(${name} ${name}.c)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Werror)
  target_link_libraries(${name} PRIVATE comm-lib::nccl Threads::Threads)
  # An RPATH overrides LD_LIBRARY_PATH, which may lead to NVIDIA's library.
  target_link_options(${name} PRIVATE "LINKER:--disable-new-dtags")
endfunction()

function(example_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "COMM_BACKEND=host;NCCL_SOCKET_IFNAME=lo")
endfunction()

enable_testing()

example(ring)
foreach(ranks 1 2 8)
  example_test(ring_of_${ranks} ring ${ranks})
endforeach()

add_test(NAME auto_is_host_without_a_gpu COMMAND ring 2)
set_tests_properties(auto_is_host_without_a_gpu PROPERTIES
                     ENVIRONMENT "COMM_BACKEND=auto;CUDA_VISIBLE_DEVICES=-1")

example(collectives)
foreach(operation all_reduce broadcast reduce all_gather reduce_scatter all_to_all gather scatter)
  example_test(${operation} collectives ${operation})
endforeach()

example(subgroups)
example_test(split_and_shrink subgroups)

example(elastic)
example_test(revoke_shrink_and_grow elastic)

example(forked)
example_test(forked_64_ranks forked 64 10)

example(launched)
example_test(launched_alone ${CMAKE_COMMAND} -E env RANK=0 WORLD_SIZE=1 $<TARGET_FILE:launched>)

example(ping_pong)
example_test(log_of_1000_messages ${CMAKE_COMMAND} -E env NCCL_DEBUG=INFO $<TARGET_FILE:ping_pong> 1000)

example(errors)
foreach(case bad_arguments bad_call_in_group disagreement timeout abort closed_log)
  example_test(errors_${case} errors ${case})
endforeach()

example(lifecycle)
foreach(case non_blocking abort_init failed_init configs call_configs scalable finalize
             revoke grow_in_a_group memory simulate device_side)
  example_test(lifecycle_${case} lifecycle ${case})
endforeach()
