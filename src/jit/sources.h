// The files of kernels_src/, which tools/embed.c turns into strings at build time.
#ifndef SGB_JIT_SOURCES_H
#define SGB_JIT_SOURCES_H

extern const int sgb_source_count;
extern const char *const sgb_source_names[];
extern const char *const sgb_source_texts[];

#endif
