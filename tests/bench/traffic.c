/* Moves bytes over TCP. `serve PORT` takes all that each client sends, and answers with one byte.
   `send ADDRESS PORT MEGABYTES` prints Gbit/s, and `burst ADDRESS PORT COUNT` the ms to serve that many clients. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static char buffer[1 << 20];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static int checked(int result, const char *what) {
  if (result < 0) perror(what), exit(1);
  return result;
}

static struct sockaddr *place(const char *address, const char *port) {
  static struct sockaddr_in where = {AF_INET};
  where.sin_port = htons(atoi(port)), where.sin_addr.s_addr = inet_addr(address);
  return (struct sockaddr *)&where;
}

static int connected(char **words) {
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  return checked(connect(fd, place(words[2], words[3]), sizeof(struct sockaddr_in)), "connect"), fd;
}

static void await_answer(int fd) { checked(read(fd, buffer, 1) - 1, "the answer"); }

int main(int count, char **words) {
  double start = now();
  if (!strcmp(words[1], "serve")) {
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    checked(bind(listener, place("0.0.0.0", words[2]), sizeof(struct sockaddr_in)), "bind");
    listen(listener, 4096), puts("ready"), fflush(stdout);
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd)) {
      while (read(fd, buffer, sizeof buffer) > 0) continue;
      send(fd, "", 1, MSG_NOSIGNAL);
    }
  } else if (!strcmp(words[1], "send")) {
    int fd = connected(words), megabytes = atoi(words[4]);
    for (int i = 0; i < megabytes; i++) checked(write(fd, buffer, 1000000), "write");
    shutdown(fd, SHUT_WR), await_answer(fd);
    printf("%f\n", megabytes * 8e-3 / (now() - start));
  } else {
    int clients = atoi(words[4]), fds[clients];
    for (int i = 0; i < clients; i++) shutdown(fds[i] = connected(words), SHUT_WR);
    for (int i = 0; i < clients; i++) await_answer(fds[i]);
    printf("%f\n", (now() - start) * 1000);
  }
  return 0;
}
