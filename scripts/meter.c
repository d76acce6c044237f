/* A pass-through stand-in for libQnnHtp.so that records what any QNN client compiles.
 *
 * It forwards every call to the library named by QNN_METER_REAL, and after each
 * QnnGraph_finalize appends one JSON line to the file named by QNN_METER_LOG: the operator
 * counts, the seconds spent in Qualcomm's compiler, and the compiler's own performance
 * estimate. It uses the public QNN API alone. See docs/benchmarks.md.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BACKEND_CREATE = 1, GRAPH_CREATE = 15, GRAPH_ADD_NODE = 18, GRAPH_FINALIZE = 19,
       PROFILE_CREATE = 28, PROFILE_EVENTS = 30, PROFILE_SUB_EVENTS = 31, PROFILE_EVENT_DATA = 32,
       PROFILE_FREE = 34, SLOTS = 96, MAX_COUNTS = 4096 };

typedef struct { uint32_t id; const char *name; uint32_t versions[6]; void *fn[SLOTS]; } Provider;
typedef struct { uint32_t version; const char *name, *package, *type; uint64_t rest[6]; } OpConfig;
typedef struct { uint32_t type, unit; uint64_t value; const char *label; } Event;
typedef uint64_t (*Call)();

static const Provider *real;
static Provider metered;
static void *backend;
static struct { void *graph; char type[48]; int count; } counts[MAX_COUNTS];
static int used, is_probe;

#define REAL(slot) ((Call)real->fn[slot])

static uint64_t backend_create(void *log, void *config, void **handle) {
  uint64_t status = REAL(BACKEND_CREATE)(log, config, handle);
  if (!status) backend = *handle;
  return status;
}

/* hexport's audit compiles small graphs of this name, which are no part of the file. */
static uint64_t graph_create(void *context, const char *name, void *config, void **handle) {
  is_probe = !strcmp(name, "probe");
  return REAL(GRAPH_CREATE)(context, name, config, handle);
}

static uint64_t graph_add_node(void *graph, OpConfig op) {
  int i = 0;
  while (i < used && (counts[i].graph != graph || strcmp(counts[i].type, op.type))) i++;
  if (i == used && used < MAX_COUNTS) {
    counts[used].graph = graph;
    counts[used].count = 0;
    snprintf(counts[used++].type, sizeof counts[0].type, "%s", op.type);
  }
  if (i < used) counts[i].count++;
  return ((uint64_t (*)(void *, OpConfig))real->fn[GRAPH_ADD_NODE])(graph, op);
}

static void write_estimates(FILE *out, const uint64_t *ids, uint32_t n) {
  static const char *const keys[] = {
      [6] = "cycles", [7] = "cycles_low", [8] = "cycles_high", [11] = "input_fill",
      [12] = "fill", [13] = "spill", [16] = "output_spill", [17] = "ops_without_cost"};
  for (uint32_t i = 0; i < n; i++) {
    Event event = {0};
    const uint64_t *children = NULL;
    uint32_t count = 0;
    REAL(PROFILE_EVENT_DATA)(ids[i], &event);
    uint32_t key = event.type - 2000;
    if (key < sizeof keys / sizeof *keys && keys[key])
      fprintf(out, "\"%s\": %llu, ", keys[key], (unsigned long long)event.value);
    if (!REAL(PROFILE_SUB_EVENTS)(ids[i], &children, &count)) write_estimates(out, children, count);
  }
}

static void write_op_counts(FILE *out, void *graph) {
  const char *separator = "";
  int kept = 0;
  for (int i = 0; i < used; i++) {
    if (counts[i].graph != graph) { counts[kept++] = counts[i]; continue; }
    fprintf(out, "%s\"%s\": %d", separator, counts[i].type, counts[i].count);
    separator = ", ";
  }
  used = kept;
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static uint64_t graph_finalize(void *graph, void *profile, void *signal) {
  void *own = NULL;
  if (!profile) REAL(PROFILE_CREATE)(backend, 1, &own);
  if (own) profile = own;
  double start = now();
  uint64_t status = REAL(GRAPH_FINALIZE)(graph, profile, signal);
  double seconds = now() - start;

  FILE *out = fopen(getenv("QNN_METER_LOG") ?: "/dev/stderr", "a");
  if (out) {
    const uint64_t *ids = NULL;
    uint32_t count = 0;
    fprintf(out, "{\"status\": %u, \"seconds\": %.3f, ", (unsigned)(status & 0xffff), seconds);
    fprintf(out, "\"probe\": %d, ", is_probe);
    if (profile && !REAL(PROFILE_EVENTS)(profile, &ids, &count)) write_estimates(out, ids, count);
    fputs("\"ops\": {", out);
    write_op_counts(out, graph);
    fputs("}}\n", out);
    fclose(out);
  }
  if (own) REAL(PROFILE_FREE)(own);
  return status;
}

uint64_t QnnInterface_getProviders(const Provider ***providers, uint32_t *count) {
  static const Provider *list[] = {&metered};
  if (!real) {
    const char *path = getenv("QNN_METER_REAL");
    void *library = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    if (!library) {
      fprintf(stderr, "meter: set QNN_METER_REAL to the path of Qualcomm's libQnnHtp.so\n");
      return 1;
    }
    const Provider **found;
    uint64_t status = ((Call)dlsym(library, "QnnInterface_getProviders"))(&found, count);
    if (status) return status;
    real = found[0];
    metered = *real;
    metered.fn[BACKEND_CREATE] = backend_create;
    metered.fn[GRAPH_CREATE] = graph_create;
    metered.fn[GRAPH_ADD_NODE] = graph_add_node;
    metered.fn[GRAPH_FINALIZE] = graph_finalize;
  }
  *providers = list;
  *count = 1;
  return 0;
}
