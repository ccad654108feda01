/* Sends and answers datagrams, for the tests of a task's own network.
   `echo PORT` answers each datagram with itself.
   `from PORT... ADDRESS PORT` sends the number of each of those ports from that port.
   `connect PORT ADDRESS PORT` makes a TCP connection from that port. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct sockaddr_in place(const char *address, const char *port) {
  return (struct sockaddr_in){AF_INET, htons(atoi(port)), {inet_addr(address)}};
}

static int bound(int kind, const char *port) {
  struct sockaddr_in here = place("0.0.0.0", port);
  int fd = socket(AF_INET, kind, 0);
  if (bind(fd, (struct sockaddr *)&here, sizeof here)) perror("bind"), exit(1);
  return fd;
}

int main(int count, char **words) {
  struct sockaddr_in peer;
  if (!strcmp(words[1], "echo")) {
    int fd = bound(SOCK_DGRAM, words[2]);
    /* The parent returns once the port is open. */
    if (fork()) return 0;
    for (;;) {
      char text[512];
      socklen_t size = sizeof peer;
      int length = recvfrom(fd, text, sizeof text, 0, (struct sockaddr *)&peer, &size);
      sendto(fd, text, length, 0, (struct sockaddr *)&peer, size);
    }
  }
  peer = place(words[count - 2], words[count - 1]);
  if (!strcmp(words[1], "connect"))
    return connect(bound(SOCK_STREAM, words[2]), (struct sockaddr *)&peer, sizeof peer) != 0;
  for (int i = 2; i < count - 2; i++)
    if (sendto(bound(SOCK_DGRAM, words[i]), words[i], strlen(words[i]), 0, (struct sockaddr *)&peer, sizeof peer) < 0)
      perror("sendto"), exit(1);
  return 0;
}
