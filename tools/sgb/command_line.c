// sgb's command line.
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "suites.h"

static const char HELP[] =
    "Usage: sgb COMMAND [OPTION]...\n"
    "\n"
    "Commands:\n"
    "  info      Show the GPU, the driver, NVRTC and the arithmetic, or what is missing.\n"
    "  verify    Compare every kernel with the CPU engine, and print digests to pin in CI.\n"
    "  bench     Check and time operations, beside cuBLAS, if that is installed.\n"
    "  compile   Compile without a GPU, fill the cache, and list registers, shared memory and spills.\n"
    "  cache     Show the cache of compiled kernels, or empty it with --clear.\n"
    "\n"
    "Options of info, verify and bench:\n"
    "  --device D        A GPU's number (default 0). info and verify also take cpu, cpu-ampere\n"
    "                    and cpu-blackwell.\n"
    "  --force NAME      Use only this backend (fma, mma, wgmma) or variant for its tier.\n"
    "Options of those and compile:\n"
    "  --cache-dir DIR   Keep compiled kernels there; \"\" keeps none. cache takes this too.\n"
    "  --nvrtc PATH      NVRTC's library or its folder.\n"
    "  --ptx             Compile to PTX, as for a GPU that is newer than NVRTC.\n"
    "Options of info, verify and compile:\n"
    "  --family NAME     One of the ops below, or all. It can be repeated. The default is all for verify,\n"
    "                    and dense for the others.\n"
    "Options of verify:\n"
    "  --seed N          For the comparisons. It does not change the digests.\n"
    "  --arch sm_XX      Run the kernels of an older GPU, as PTX, with this GPU's arithmetic.\n"
    "Options of bench:\n"
    "  --suite NAME      One of the suites below (default: all); or sweep, which draws --count N shapes\n"
    "                    (60) from --seed N. docs/performance.md says what M, K and N are in each.\n"
    "  --shape M,K,N     Your own shape, for a --suite, or with --op forward|dx|dw, --dtype bf16|f16|f32,\n"
    "                    --tier tensor|scalar and --layout kn|nk (of the forward GEMM's weights).\n"
    "  --variants        Also time every variant that can run each case.\n"
    "  --specialized     Time the kernels for one type and layout each, which Python uses.\n"
    "  --json            Print one JSON object for each case.\n"
    "Options of compile:\n"
    "  --arch sm_XX      The architecture, from sm_80.\n"
    "\n"
    "  --help, --version\n"
    "\n"
    "Exit status: 0 success, 1 a wrong result or another failure, 2 wrong usage, 3 no usable GPU.\n";

// Each command lists the options that it takes by their letters here.
static const struct option OPTIONS[] = {{"device", required_argument, NULL, 'd'},
                                        {"force", required_argument, NULL, 'f'},
                                        {"cache-dir", required_argument, NULL, 'c'},
                                        {"nvrtc", required_argument, NULL, 'n'},
                                        {"family", required_argument, NULL, 'F'},
                                        {"ptx", no_argument, NULL, 'p'},
                                        {"seed", required_argument, NULL, 'r'},
                                        {"suite", required_argument, NULL, 's'},
                                        {"shape", required_argument, NULL, 'S'},
                                        {"op", required_argument, NULL, 'o'},
                                        {"dtype", required_argument, NULL, 't'},
                                        {"tier", required_argument, NULL, 'T'},
                                        {"layout", required_argument, NULL, 'l'},
                                        {"count", required_argument, NULL, 'N'},
                                        {"variants", no_argument, NULL, 'v'},
                                        {"specialized", no_argument, NULL, 'z'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"arch", required_argument, NULL, 'a'},
                                        {"clear", no_argument, NULL, 'C'},
                                        {"help", no_argument, NULL, 'h'},
                                        {"version", no_argument, NULL, 'V'},
                                        {NULL, 0, NULL, 0}};

static const struct {
    const char *name, *options;
    int (*run)(const Arguments *arguments);
} COMMANDS[] = {{"info", "dfcnpF", run_info},
                {"verify", "dfcnprFa", run_verify},
                {"bench", "dfcnprsSotTlNvzj", run_bench},
                {"compile", "cnpaF", run_compile},
                {"cache", "cC", run_cache}};

static int64_t number(const char *option, const char *text, int64_t least, int64_t most) {
    char *end = NULL;
    errno = 0;
    const long long value = strtoll(text, &end, 10);
    if (errno || end == text || *end || value < least || value > most)
        usage_error("--%s is '%s', not a number from %lld to %lld", option, text, (long long)least,
                    (long long)most);
    return value;
}

static int32_t device(const char *text) {
    if (strcmp(text, "cpu") == 0)
        return SGB_DEVICE_CPU;
    if (strcmp(text, "cpu-blackwell") == 0)
        return SGB_DEVICE_CPU_BLACKWELL;
    return strcmp(text, "cpu-ampere") == 0 ? SGB_DEVICE_CPU_AMPERE
                                           : (int32_t)number("device", text, 0, INT32_MAX);
}

static void take_option(Arguments *a, int letter, const char *value) {
    const struct {
        int letter;
        const char **text;
    } texts[] = {{'f', &a->engine.force},
                 {'c', &a->engine.cache_dir},
                 {'n', &a->engine.nvrtc_path},
                 {'s', &a->suite},
                 {'S', &a->shape},
                 {'o', &a->op},
                 {'t', &a->dtype},
                 {'T', &a->tier},
                 {'l', &a->layout},
                 {'a', &a->arch}};
    for (size_t i = 0; i < SGB_COUNT(texts); i++)
        if (letter == texts[i].letter)
            *texts[i].text = value;
    if (letter == 'd')
        a->engine.device = device(value);
    if (letter == 'F')
        a->engine.families |= family_bits(value);
    if (letter == 'r')
        a->seed = (uint64_t)number("seed", value, 0, INT64_MAX);
    if (letter == 'N')
        a->count = number("count", value, 1, 100000);
    a->engine.flags |= letter == 'p' ? SGB_ENGINE_PTX : 0;
    a->engine.flags |= letter == 'z' ? SGB_ENGINE_SPECIALIZED : 0;
    a->variants |= letter == 'v';
    a->clear |= letter == 'C';
    a->json |= letter == 'j';
}

static int print_help(void) {
    printf("%s\nOps:", HELP);
    for (int i = 0; i < SGB_OP_COUNT; i++)
        printf(" %s", sgb_ops[i]->name);
    printf("\nSuites:");
    print_suites();
    printf("\n");
    return EXIT_SUCCESS;
}

static int finish(int status) {
    if (fflush(stdout) != 0 || ferror(stdout))
        die("cannot write the output: %s", strerror(errno));
    return status;
}

int sgb_main(int argc, char **argv) {
    Arguments arguments = {
        .engine = {.size = sizeof arguments.engine, .log = show_log}, .seed = 1, .count = 60};
    bool given[SGB_COUNT(OPTIONS)] = {false};
    for (int letter, index = 0; (letter = getopt_long(argc, argv, ":h", OPTIONS, &index)) != -1;) {
        if (letter == 'h')
            return finish(print_help());
        if (letter == 'V')
            return finish(printf("sgb %s\n", sgb_version()) < 0);
        if (letter == '?' || letter == ':')
            usage_error(letter == ':' ? "%s needs a value" : "%s is not an option", argv[optind - 1]);
        given[index] = true;
        take_option(&arguments, letter, optarg);
    }
    if (optind == argc)
        usage_error("a command is needed");
    if (optind + 1 < argc)
        usage_error("'%s' was not expected", argv[optind + 1]);
    for (size_t i = 0; i < SGB_COUNT(COMMANDS); i++) {
        if (strcmp(argv[optind], COMMANDS[i].name) != 0)
            continue;
        for (size_t j = 0; j < SGB_COUNT(OPTIONS); j++)
            if (given[j] && !strchr(COMMANDS[i].options, OPTIONS[j].val))
                usage_error("%s does not take --%s", COMMANDS[i].name, OPTIONS[j].name);
        return finish(COMMANDS[i].run(&arguments));
    }
    usage_error("'%s' is not a command", argv[optind]);
}
