/* From Python's arrays to a call of uop_run. It follows pool.c.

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
};

/* One of the plan's buffers. A temporary lies at `offset` in the arena. `written` means, for the
   caller's buffer, that it must be writable; and for a temporary, that it starts as zeros. */
struct buffer { int64_t bytes, itemsize, offset, written; };

struct program {
  const struct python *python;
  int (*run)(void *const *buffers, int64_t start, int64_t stop, const struct uop_host *host);
  const struct buffer *buffers;
  int64_t given, total, threads, scratch_offset, scratch_stride;
};

enum { UNFIT_BUFFER = -3 };

int uop_launch(const struct program *program, void *arrays, char *arena, int64_t start,
               int64_t stop) {
  const struct python *python = program->python;
  struct view *views = malloc(program->given * sizeof *views + program->total * sizeof(void *) + 1);
  if (!views) return UOP_NO_MEMORY;
  void **pointers = (void **)(views + program->given);

  int64_t held = 0;
  int fit = 1, result = UNFIT_BUFFER;
  while (fit && held < program->given) {
    const struct buffer *buffer = &program->buffers[held];
    struct view *view = &views[held];
    if (python->get_view(python->tuple_item(arrays, held), view, 0)) break;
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
    result = program->run(pointers, start, stop, &host.host);
    python->take_gil(thread);
  }
  while (held) python->release_view(&views[--held]);
  free(views);
  return result;
}
