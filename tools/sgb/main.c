#include "cli.h"

int main(int argc, char **argv) {
    return sgb_main(argc, argv);
}
