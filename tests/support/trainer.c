/* Stands in for a trainer with loader workers. Told to stop or warned, it needs an answer from each worker
 * before it can save, and they die of any signal. It prints each signal that it gets.
 * A worker holds the trainer's end of its socket too, so it stays until someone ends it.
 *
 *   trainer [CHECKPOINT]    with `threaded` for CHECKPOINT, its first thread exits and another does the work
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { WORKERS = 2 };
static int workers[WORKERS], signals[2], step;
static const char *checkpoint = "/dev/null";

static void note(int number) {
  dprintf(1, "signal %d\n", number);
  write(signals[1], "", 1);
}

static void *train(void *unused) {
  char byte;
  int alive = 0;
  usleep(100000);
  dprintf(1, "ready at step %d\n", step);
  read(signals[0], &byte, 1);
  /* Long enough for a second signal, or for a worker's death, to show. */
  for (int tick = 0; tick < 7; tick++) usleep(100000);
  for (int n = 0; n < WORKERS; n++)
    alive += send(workers[n], "", 1, MSG_NOSIGNAL) == 1 && read(workers[n], &byte, 1) == 1;
  FILE *file = alive == WORKERS ? fopen(checkpoint, "w") : NULL;
  int saved = file && fprintf(file, "%d\n", step + 1) > 0 && !fclose(file);
  dprintf(1, saved ? "saved\n" : "lost its workers\n");
  _exit(!saved);
}

int main(int argc, char **argv) {
  for (int n = 0; n < WORKERS; n++) {
    int pair[2];
    char byte;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    if (!fork()) {
      close(1);
      while (read(pair[1], &byte, 1) == 1) write(pair[1], &byte, 1);
      _exit(0);
    }
    close(pair[1]);
    workers[n] = pair[0];
  }
  pipe(signals);
  signal(SIGTERM, note), signal(SIGUSR1, note), signal(SIGINT, note);
  if (argc > 1 && !strcmp(argv[1], "threaded")) {
    pthread_t thread;
    pthread_create(&thread, NULL, train, NULL);
    pthread_exit(NULL);
  }
  FILE *file = argc > 1 ? fopen(checkpoint = argv[1], "r") : NULL;
  if (file) fscanf(file, "%d", &step);
  train(NULL);
}
