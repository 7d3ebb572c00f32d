/* From Python's arrays to a call of uop_run. It follows pool.c and run.h.

   Asking an array for its address costs a microsecond in Python, and a step has hundreds. So it is
   done here, by the stable part of Python's C API. program.py passes the functions in, which spares
   users from needing Python's headers. */
#include <stdlib.h>

struct view { /* Py_buffer */
  void *data, *owner;
  intptr_t bytes, itemsize;
  int readonly, dimensions;
  void *unused[5];
};

struct python {
  void *(*tuple_item)(void *tuple, intptr_t position);
  int (*get_view)(void *object, struct view *view, int flags);
  void (*release_view)(struct view *view);
  void *(*release_gil)(void);
  void (*take_gil)(void *thread);
  void *(*get_attribute)(void *object, void *name);
  int (*compare)(void *a, void *b, int how);
  void (*release)(void *object);
  int64_t (*from_int)(void *object);
  void *(*to_int)(int64_t number);
  void *(*error)(void);
  void *dtype; /* the string "dtype" */
};

/* One of the plan's buffers. A temporary lies at `offset` in the arena. `written` means, for the
   caller's buffer, that it must be writable; and for a temporary, that it starts as zeros. */
struct buffer { int64_t bytes, itemsize, offset, written; void *dtype; };

struct python uop_python; /* filled in when this library is loaded */
static const struct python *const python = &uop_python;

struct program {
  int (*run)(void *const *buffers, int64_t start, int64_t stop, const struct uop_host *host);
  const struct uop_table *table; /* what to walk, if the library has no uop_run */
  const struct buffer *buffers;
  int64_t given, total, threads, scratch_offset, scratch_stride;
};

enum { UNFIT_BUFFER = -3, PY_EQ = 2 };

static int has_dtype(void *array, void *expected) {
  void *found = python->get_attribute(array, python->dtype);
  if (!found) return 0;
  int equal = python->compare(found, expected, PY_EQ) == 1;
  python->release(found);
  return equal;
}

static int launch(const struct program *program, void *arrays, char *arena, int64_t start,
                  int64_t stop) {
  struct view *views = malloc(program->given * sizeof *views + program->total * sizeof(void *) + 1);
  if (!views) return UOP_NO_MEMORY;
  void **pointers = (void **)(views + program->given);

  int64_t held = 0;
  int fit = 1, result = UNFIT_BUFFER;
  while (fit && held < program->given) {
    const struct buffer *buffer = &program->buffers[held];
    struct view *view = &views[held];
    void *array = python->tuple_item(arrays, held);
    if (!has_dtype(array, buffer->dtype) || python->get_view(array, view, 0)) break;
    fit = view->bytes == buffer->bytes && !(view->readonly && buffer->written) &&
          (!view->bytes || (uintptr_t)view->data % buffer->itemsize == 0);
    pointers[held++] = view->data;
  }
  if (fit && held == program->given) {
    void *thread = python->release_gil();
    for (int64_t k = held; k < program->total; k++) {
      const struct buffer *buffer = &program->buffers[k];
      pointers[k] = arena + buffer->offset;
      if (buffer->written && start == 0) memset(pointers[k], 0, buffer->bytes);
    }
    struct pool_host host = {
        {spread, arena + program->scratch_offset}, program->threads, program->scratch_stride};
    result = program->run ? program->run(pointers, start, stop, &host.host)
                          : uop_walk(program->table, pointers, start, stop, &host.host);
    python->take_gil(thread);
  }
  while (held) python->release_view(&views[--held]);
  free(views);
  return result;
}

/* `launch` as a built-in function of Python, which is much quicker to call than one of ctypes.
   `self` is the program's address, and the arguments are the others of `launch`. */
void *uop_launch(void *self, void *const *arguments, intptr_t count) {
  (void)count;
  const struct program *program = (void *)(intptr_t)python->from_int(self);
  char *arena = (void *)(intptr_t)python->from_int(arguments[1]);
  int64_t start = python->from_int(arguments[2]), stop = python->from_int(arguments[3]);
  int result = launch(program, arguments[0], arena, start, stop);
  return python->error() ? 0 : python->to_int(result);
}
