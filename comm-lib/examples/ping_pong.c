/* Two ranks pass a counter back and forth.
 *
 * usage: ping_pong MESSAGES */

#include "check.h"

int main(int argc, char** argv) {
  int messages = argc == 2 ? atoi(argv[1]) : 0, counters[2] = {0, 0};
  REQUIRE(messages > 0, "usage: ping_pong MESSAGES");
  ncclComm_t comms[2];
  CHECK(ncclCommInitAll(comms, 2, NULL));
  for (int message = 1; message <= messages; message++) {
    int from = message % 2, to = 1 - from;
    counters[from]++;
    CHECK(ncclGroupStart());
    CHECK(ncclSend(&counters[from], 1, ncclInt, to, comms[from], NULL));
    CHECK(ncclRecv(&counters[to], 1, ncclInt, from, comms[to], NULL));
    CHECK(ncclGroupEnd());
    REQUIRE(counters[to] == message, "message %d says %d", message, counters[to]);
  }
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommDestroy(comms[rank]));
  return 0;
}
