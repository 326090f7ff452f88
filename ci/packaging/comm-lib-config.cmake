# Defines the target comm-lib::nccl. Paths start at this file, so the installation can be moved.

if(TARGET comm-lib::nccl)
  return()
endif()

get_filename_component(_comm_lib_prefix "${CMAKE_CURRENT_LIST_FILE}" REALPATH)
get_filename_component(_comm_lib_prefix "${_comm_lib_prefix}/../../../.." ABSOLUTE)

if(EXISTS "${_comm_lib_prefix}/lib/libnccl.so.2" AND EXISTS "${_comm_lib_prefix}/include/nccl.h")
  add_library(comm-lib::nccl SHARED IMPORTED)
  set_target_properties(comm-lib::nccl PROPERTIES
    IMPORTED_LOCATION "${_comm_lib_prefix}/lib/libnccl.so.2"
    IMPORTED_SONAME libnccl.so.2
    INTERFACE_INCLUDE_DIRECTORIES "${_comm_lib_prefix}/include")
else()
  set(comm-lib_FOUND FALSE)
  set(comm-lib_NOT_FOUND_MESSAGE "${_comm_lib_prefix} lacks lib/libnccl.so.2 or include/nccl.h")
endif()
unset(_comm_lib_prefix)
