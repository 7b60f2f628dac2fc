// Lets a command that writes files unwind, and so remove them, when it is asked to stop.
#pragma once

namespace moefuse::cli {

// From here on Ctrl-C and its kin are only recorded. A second one ends the process at once.
void defer_interrupts();

void throw_if_interrupted();

// Ends the process by the recorded signal, if there is one, so that a calling shell stops too.
void resume_interrupt();

}  // namespace moefuse::cli
