/* Times one task on one workload, and prints a line of JSON. bench/measure.py follows the same
 * protocol for the peers. */
#include "tasks.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WARM_UPS = 2, FEWEST_RUNS = 5, MOST_RUNS = 100000, LARGEST_SCALE = 1000 };

static const char usage[] =
    "usage: batchlift-bench WORKLOAD TASK SYSTEM [OPTION...]\n"
    "       batchlift-bench --list  (prints the combinations that exist)\n"
    "  --batch-scale X     multiplies the batch size, by at most 1000\n"
    "  --device DEVICE     where the tensors are, as in cuda (default cpu)\n"
    "  --seconds X         how long to repeat the call (default 1; 0 calls it once)\n"
    "  --save-inputs FILE  writes the weights and the data as safetensors\n"
    "  --save-result FILE  writes the result likewise\n";

typedef struct settings {
    const workload *workload;
    const method *method;
    double batch_scale, seconds;
    const char *device, *inputs_path, *result_path;
} settings;

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* A figure of Linux's about this process; 0 elsewhere. */
static double memory_mib(const char *field) {
    FILE *status = fopen("/proc/self/status", "r");
    if (!status)
        return 0;
    char line[256];
    double kib = 0;
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0)
            kib = strtod(line + strlen(field), NULL);
    fclose(status);
    return kib / 1024;
}

static void reset_peak_memory(void) {
    FILE *control = fopen("/proc/self/clear_refs", "w");
    if (control) {
        fputs("5", control);
        fclose(control);
    }
}

/* None, or one element on a GPU. Reading it waits for the kernels that were launched before. */
static bl_value fence;

/* The time includes releasing the result. */
static bl_value timed_call(bl_value f, bl_value args, double *ms) {
    double start = now_ms();
    bl_scope scope = bl_enter();
    bl_value result = bl_apply(f, args);
    if (!bl_failed(result) && bl_kind_of(fence) == BL_KIND_TENSOR)
        result = bl_item(fence);
    result = bl_leave(scope, bl_failed(result) ? result : BL_NONE);
    *ms = now_ms() - start;
    return result;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static bl_value measure(bl_value f, bl_value args, double seconds) {
    static double times[MOST_RUNS];
    memset(times, 1, sizeof times); /* resident before the baseline is taken */
    double baseline = memory_mib("RssAnon:"), first_ms;
    bl_value status = timed_call(f, args, &first_ms);
    reset_peak_memory();
    for (int i = 0; i < WARM_UPS && !bl_failed(status); i++)
        status = timed_call(f, args, &times[0]);

    int runs = 0;
    double end = now_ms() + 1e3 * seconds;
    while (!bl_failed(status) && runs < MOST_RUNS && (runs < FEWEST_RUNS || now_ms() < end))
        status = timed_call(f, args, &times[runs++]);
    if (bl_failed(status))
        return status;
    double peak = memory_mib("VmHWM:") - memory_mib("RssFile:") - baseline;
    qsort(times, runs, sizeof times[0], ascending);
    printf("{\"median_ms\": %.5g, \"first_ms\": %.5g, \"peak_mib\": %.1f, \"runs\": %d}\n",
           times[runs / 2], first_ms, fmax(peak, 0), runs);
    return BL_NONE;
}

static bl_value to_device(bl_value args, void *device) {
    return bl_to(bl_at(args, 0), (const char *)device, bl_dtype_of(bl_at(args, 0)));
}

static bl_value run(const settings *chosen) {
    bl_seed(0);
    double batch = ceil((double)chosen->workload->batch * chosen->batch_scale);
    bl_value args = chosen->workload->draw((int64_t)batch);
    if (strcmp(chosen->device, "cpu") != 0) {
        args = bl_tree_map(bl_fn(to_device, (void *)chosen->device), BL_TUPLE(args));
        fence = bl_zeros(1, BL_NONE, BL_NONE, chosen->device);
    }
    bl_value f = method_function(chosen->method, chosen->workload);
    if (chosen->inputs_path)
        bl_save_safetensors(
            chosen->inputs_path,
            BL_DICT("params", bl_at(args, 0), "inputs", bl_at(args, 1), "targets", bl_at(args, 2)));
    bl_value status = chosen->seconds > 0 ? measure(f, args, chosen->seconds) : BL_NONE;
    if (bl_failed(status) || (chosen->seconds > 0 && !chosen->result_path))
        return status;
    bl_value result = bl_apply(f, args);
    if (bl_kind_of(result) == BL_KIND_TENSOR)
        result = BL_DICT("result", result);
    return chosen->result_path ? bl_save_safetensors(chosen->result_path, result) : result;
}

static double parse_number(const char *text) {
    char *end;
    double number = strtod(text, &end);
    return end == text || *end ? NAN : number;
}

static bool parse(int argc, char **argv, settings *chosen) {
    static const struct option options[] = {{"batch-scale", required_argument, NULL, 'b'},
                                            {"device", required_argument, NULL, 'd'},
                                            {"seconds", required_argument, NULL, 's'},
                                            {"save-inputs", required_argument, NULL, 'i'},
                                            {"save-result", required_argument, NULL, 'r'},
                                            {NULL}};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == 'b')
            chosen->batch_scale = parse_number(optarg);
        else if (option == 's')
            chosen->seconds = parse_number(optarg);
        else if (option == 'd')
            chosen->device = optarg;
        else if (option == 'i')
            chosen->inputs_path = optarg;
        else if (option == 'r')
            chosen->result_path = optarg;
        else
            return false;
    }
    if (argc - optind != 3)
        return false;
    char **names = argv + optind;
    for (int i = 0; i < WORKLOAD_COUNT; i++)
        if (strcmp(workloads[i].name, names[0]) == 0)
            chosen->workload = &workloads[i];
    for (const method *at = methods; at->task; at++)
        if (strcmp(at->task, names[1]) == 0 && strcmp(at->system, names[2]) == 0)
            chosen->method = at;
    return chosen->workload && chosen->method && method_fits(chosen->method, chosen->workload) &&
           chosen->seconds >= 0 && chosen->batch_scale > 0 && chosen->batch_scale <= LARGEST_SCALE;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--list") == 0) {
        for (int i = 0; i < WORKLOAD_COUNT; i++)
            for (const method *at = methods; at->task; at++)
                if (method_fits(at, &workloads[i]))
                    printf("%s %s %s\n", workloads[i].name, at->task, at->system);
        return 0;
    }
    settings chosen = {.batch_scale = 1, .seconds = 1, .device = "cpu"};
    if (!parse(argc, argv, &chosen)) {
        fputs(usage, stderr);
        return 2;
    }
    bl_scope scope = bl_enter();
    bl_value result = bl_leave(scope, run(&chosen));
    if (bl_failed(result))
        fprintf(stderr, "batchlift-bench: %s\n", bl_message(result));
    return bl_failed(result);
}
