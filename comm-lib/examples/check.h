/* What the examples share: checks that end the program with their source line and cause. */

#ifndef EXAMPLES_CHECK_H
#define EXAMPLES_CHECK_H

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition, ...)                       \
  do {                                                \
    if (!(condition)) {                               \
      fprintf(stderr, "%s:%d: ", __FILE__, __LINE__); \
      fprintf(stderr, __VA_ARGS__);                   \
      fputc('\n', stderr);                            \
      exit(1);                                        \
    }                                                 \
  } while (0)

#define CHECK(call)                                                                        \
  do {                                                                                     \
    ncclResult_t result = (call);                                                          \
    REQUIRE(result == ncclSuccess, "%s: %s", ncclGetErrorString(result), ncclGetLastError(NULL)); \
  } while (0)

#define FAILS(call, code, cause)                                                                \
  do {                                                                                          \
    ncclResult_t result = (call);                                                               \
    REQUIRE(result == (code), "the result is \"%s\"", ncclGetErrorString(result));              \
    REQUIRE(strstr(ncclGetLastError(NULL), cause), "the cause is \"%s\"", ncclGetLastError(NULL)); \
  } while (0)

static inline float* floats(size_t count) {
  float* values = calloc(count, sizeof(float));
  REQUIRE(values, "out of memory");
  return values;
}

/* Differs by rank and by index, and is small enough for sums to be exact. */
static inline float sample(int rank, size_t index) {
  return (float)((index * 31 + (size_t)rank * 1009) % 8191);
}

#endif
