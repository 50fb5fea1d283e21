// Writes files as the C strings that src/jit/sources.h declares.
// Usage: embed OUTPUT.c FOLDER NAME...
#include <stdbool.h>
#include <stdio.h>

// As bytes, since C promises string literals of only 4095 characters.
static bool embed(FILE *out, const char *folder, const char *name, int index) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *in = fopen(path, "rb");
    if (!in) {
        perror(path);
        return false;
    }
    fprintf(out, "static const unsigned char text_%d[] = {\n", index);
    for (int byte = fgetc(in); byte != EOF; byte = fgetc(in))
        fprintf(out, "%d,%s", byte, byte == '\n' ? "\n" : "");
    fprintf(out, "0};\n");
    const bool whole = !ferror(in);
    return fclose(in) == 0 && whole;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: embed OUTPUT.c FOLDER NAME...\n");
        return 2;
    }
    FILE *out = fopen(argv[1], "w");
    if (!out) {
        perror(argv[1]);
        return 1;
    }
    char **names = argv + 3;
    const int count = argc - 3;
    bool whole = true;
    fprintf(out, "#include \"jit/sources.h\"\n");
    for (int i = 0; i < count && whole; i++)
        whole = embed(out, argv[2], names[i], i);
    fprintf(out, "const int sgb_source_count = %d;\nconst char *const sgb_source_names[] = {\n", count);
    for (int i = 0; i < count; i++)
        fprintf(out, "\"%s\",\n", names[i]);
    fprintf(out, "};\nconst char *const sgb_source_texts[] = {\n");
    for (int i = 0; i < count; i++)
        fprintf(out, "(const char *)text_%d,\n", i);
    fprintf(out, "};\n");
    whole = whole && !ferror(out);
    return fclose(out) == 0 && whole ? 0 : 1;
}
