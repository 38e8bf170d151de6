/* Keeps a value in a store, and sums a gradient into it. See docs/c-api.md. */
#include <gradkeel.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 3072 };

static void check(gradkeel_status status) {
  if (status == GRADKEEL_OK) return;
  fprintf(stderr, "%s\n", gradkeel_last_error());
  exit(1);
}

static void run(gradkeel_store* store, int op, const gradkeel_entry* entry) {
  const gradkeel_store_call call = {.size = sizeof call, .op = op, .entry_count = 1, .entries = entry};
  gradkeel_work* work = NULL;
  check(gradkeel_store_submit(store, &call, &work));
  check(gradkeel_wait(work, GRADKEEL_FOREVER));
  gradkeel_work_release(work);
}

int main(void) {
  gradkeel_client* client = NULL;
  gradkeel_group* world = NULL;
  gradkeel_store* store = NULL;
  check(gradkeel_connect(NULL, -1, &client));
  check(gradkeel_group_create(client, "world", NULL, 0, 60000, &world));
  check(gradkeel_store_create(world, "weights", NULL, &store));

  static float values[COUNT];
  const int64_t shape[] = {COUNT};
  const gradkeel_buffer buffer = {.data = values, .bytes = sizeof values};
  const gradkeel_entry entry = {.key = {.name = "w"},
                                .type = GRADKEEL_FLOAT32,
                                .dims = 1,
                                .shape = shape,
                                .input = buffer,
                                .output = buffer};
  run(store, GRADKEEL_STORE_INIT, &entry);
  for (int i = 0; i < COUNT; ++i) values[i] = 1;
  run(store, GRADKEEL_STORE_PUSHPULL, &entry);

  const gradkeel_shard* shards = NULL;
  size_t count = 0;
  check(gradkeel_store_owners(store, entry.key, &shards, &count));
  printf("sum %g, in %zu shards from rank %d on\n", values[COUNT - 1], count, shards[0].rank);

  gradkeel_store_release(store);
  gradkeel_group_release(world);
  gradkeel_disconnect(client);
  return 0;
}
