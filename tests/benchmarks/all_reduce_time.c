/* A rank that times an all-reduce of float32 in place: gradkeel's, or with -DWITH_MPI Open MPI's.
 * It times, checks and takes turns as gradkeel.bench's timer.py, workload.py and turns.py do.
 *
 *   all_reduce_time ROUNDS ROUND_SECONDS BYTES... RESULTS TURNS
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PERIOD = 13, CALLS_ON_ONE_BUFFER = 16, ALIGNMENT = 64 };

static int rank;
static int ranks;

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "rank %d: %s\n", rank, otherwise);
  exit(1);
}

#ifdef WITH_MPI
#include <mpi.h>

/* By default, an error in MPI ends the job. */
static void join(void) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static void sum(float* values, size_t count) {
  MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void maximum(double* values, size_t count) {
  MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

static void leave(void) { MPI_Finalize(); }

#else
#include <gradkeel.h>

static gradkeel_client* client;
static gradkeel_group* world;

static void check(gradkeel_status status) {
  if (status != GRADKEEL_OK) require(0, gradkeel_last_error());
}

static void join(void) {
  check(gradkeel_connect(NULL, -1, &client));
  check(gradkeel_group_create(client, "world", NULL, 0, GRADKEEL_FOREVER, &world));
  rank = gradkeel_rank(client);
  ranks = gradkeel_world_size(client);
}

static void all_reduce(void* values, size_t bytes, int type, int reduction) {
  const gradkeel_buffer buffer = {.data = values, .bytes = bytes};
  const gradkeel_call call = {.size = sizeof call,
                              .op = GRADKEEL_ALLREDUCE,
                              .type = type,
                              .reduction = reduction,
                              .input_count = 1,
                              .output_count = 1,
                              .inputs = &buffer,
                              .outputs = &buffer};
  check(gradkeel_run(world, &call));
}

static void sum(float* values, size_t count) {
  all_reduce(values, count * sizeof *values, GRADKEEL_FLOAT32, GRADKEEL_SUM);
}

static void maximum(double* values, size_t count) {
  all_reduce(values, count * sizeof *values, GRADKEEL_FLOAT64, GRADKEEL_MAX);
}

static void leave(void) {
  gradkeel_group_release(world);
  gradkeel_disconnect(client);
}
#endif

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int connect_for_turns(const char* path) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  const int link = socket(AF_UNIX, SOCK_STREAM, 0);
  require(connect(link, (struct sockaddr*)&address, sizeof address) == 0, "cannot reach the benchmark");
  return link;
}

static void await_turn(int link) {
  char byte = '.';
  require(write(link, &byte, 1) == 1 && read(link, &byte, 1) == 1, "the benchmark has ended");
}

/* Each call on a buffer sums the results of the one before. With a power of two of ranks, none is rounded. */
static void check_sums(const float* values, size_t count) {
  float expected[PERIOD] = {0};
  for (int item = 0; item < PERIOD; ++item) {
    for (int source = 0; source < ranks; ++source) expected[item] += (float)((item + source) % PERIOD);
    for (int call = 1; call < CALLS_ON_ONE_BUFFER; ++call) expected[item] *= (float)ranks;
  }
  for (size_t item = 0; item < count; ++item)
    require(values[item] == expected[item % PERIOD], "a sum is wrong");
}

/* Returns the seconds from the first rank's start to the last rank's end. */
static double time_round(size_t count, size_t buffers) {
  const size_t stride = (count * sizeof(float) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT / sizeof(float);
  float* all = aligned_alloc(ALIGNMENT, buffers * stride * sizeof(float));
  require(all != NULL, "out of memory");
  for (size_t buffer = 0; buffer < buffers; ++buffer) {
    for (size_t item = 0; item < count; ++item) all[buffer * stride + item] = (float)((item + rank) % PERIOD);
  }
  double barrier = 0;
  maximum(&barrier, 1);
  const double start = now();
  for (size_t buffer = 0; buffer < buffers; ++buffer) {
    for (int call = 0; call < CALLS_ON_ONE_BUFFER; ++call) sum(all + buffer * stride, count);
  }
  double times[] = {-start, now()};
  maximum(times, 2);
  for (size_t buffer = 0; buffer < buffers; ++buffer) check_sums(all + buffer * stride, count);
  free(all);
  return times[0] + times[1];
}

/* Writes a Timing of gradkeel.bench.results, but for its names. */
static void time_size(size_t bytes, int rounds, double round_seconds, int link, FILE* results) {
  fprintf(results,
          "{\"work\": \"\", \"implementation\": \"\", \"variant\": \"\", \"size\": %zu, \"seconds\": [",
          bytes);
  size_t buffers = 1;
  for (int round = -1; round < rounds; ++round) {
    await_turn(link);
    double seconds = time_round(bytes / sizeof(float), buffers);
    while (seconds < round_seconds / 2) {
      buffers = (size_t)((double)buffers * round_seconds / seconds) + 1;
      seconds = time_round(bytes / sizeof(float), buffers);
    }
    if (round >= 0)
      fprintf(results, "%s%g", round ? ", " : "", seconds / (double)buffers / CALLS_ON_ONE_BUFFER);
  }
  fputs("]}", results);
}

int main(int argc, char** argv) {
  require(argc >= 6, "usage: all_reduce_time ROUNDS ROUND_SECONDS BYTES... RESULTS TURNS");
  join();
  require(ranks <= 64 && (ranks & (ranks - 1)) == 0, "the ranks must be a power of two, up to 64");
  const int link = connect_for_turns(argv[argc - 1]);
  FILE* results = fopen(rank == 0 ? argv[argc - 2] : "/dev/null", "w");
  require(results != NULL, "cannot open the file for the results");
  for (int word = 3; word < argc - 2; ++word) {
    fputs(word == 3 ? "[" : ", ", results);
    time_size(strtoull(argv[word], NULL, 10), atoi(argv[1]), atof(argv[2]), link, results);
  }
  require(fputs("]\n", results) >= 0 && fclose(results) == 0, "cannot write the results");
  close(link);
  leave();
  return 0;
}
