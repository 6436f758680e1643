/* The entries of a zip file, read by libzip. Failures are error values. */
#ifndef MODEL_ZIP_H
#define MODEL_ZIP_H

#include "value/value.h"

typedef struct zip_reader zip_reader;

/* The reader lasts until the innermost scope closes. */
bl_value zip_reader_open(const char *path, zip_reader **zip);

/* NULL past the last. */
const char *zip_entry_name(zip_reader *zip, size_t index);

/* The number of bytes in an entry; none if there is no such entry. */
bl_value zip_entry_size(zip_reader *zip, const char *name);

/* Reads a whole entry of that size, and checks its CRC. */
bl_value zip_entry_read(zip_reader *zip, const char *name, void *bytes, size_t size);

#endif
