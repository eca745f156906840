/* A language model's sequences, for the loader's table. */
#pragma once
#include "plan.h"

__typeof__(crosstune_sequence_open) open_sequence;
__typeof__(crosstune_sequence_extend) extend_sequence;
__typeof__(crosstune_sequence_rewind) rewind_sequence;
__typeof__(crosstune_sequence_length) length_of;
__typeof__(crosstune_sequence_close) close_sequence;
