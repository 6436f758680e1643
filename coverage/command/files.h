/* The tool's own data files, and those that the user names. Failures are error values. */
#ifndef COVERAGE_COMMAND_FILES_H
#define COVERAGE_COMMAND_FILES_H

#include "value/value.h"

#include <jansson.h>

enum { MAX_FILE_BYTES = 16 << 20 };

/* Finds the data from where the program is, in a build tree or an installation. */
bl_value data_find(const char *argv0);
void data_set_folder(const char *folder);

/* The path of a data file or folder, such as "samples", until the scope closes. */
const char *data_path(const char *name);

/* Reads a file, or standard input for "-", into memory that lasts until the scope closes. A NUL
 * follows its `size` bytes. */
bl_value file_read(const char *path, char **bytes, size_t *size);

/* Sets `*text` to a file's content as a string, until the scope closes. UTF-16 becomes UTF-8, and
 * 8-bit text stays as it is. */
bl_value text_from_bytes(const char *bytes, size_t size, char **text);

/* Sets `*json` to a new reference. */
bl_value file_read_json(const char *path, json_t **json);

/* Whether write_file can be expected to work, to be asked before any long work. */
bl_value file_check_writable(const char *path);

#endif
