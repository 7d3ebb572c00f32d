/* Like uop_run, for a table of steps. */
static int uop_walk(const struct uop_table *table, void *const *buffers, int64_t start,
                    int64_t stop, const struct uop_host *host) {
  char *own = host ? 0 : __builtin_malloc(table->scratch_bytes + 64);
  if (!host && !own) return UOP_NO_MEMORY;
  char *scratch = host ? host->scratch : own + (-(uintptr_t)own & 63);
  void *args[table->most_args + 1];
  unsigned fault = -1; /* as unsigned, "none" is above every code */
  for (const struct uop_step *step = table->steps; step->task && step->kernel < stop; step++) {
    if (step->kernel < start) continue;
    for (int k = step->first_arg; k < step[1].first_arg; k++)
      args[k - step->first_arg] = buffers[table->args[k]];
    args[step[1].first_arg - step->first_arg] = (void *)host;
    unsigned code = host && step->count > 1 ? host->spread(host, step->task, args, step->count)
                                            : step->task(args, scratch, 0, step->count);
    if (code < fault) fault = code;
  }
  __builtin_free(own);
  return (int)fault;
}
