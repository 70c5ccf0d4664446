#pragma once

#include <cstdio>

// What the command line asks of the operating system.

namespace whelp::app {

/// Ctrl-C and SIGTERM exit at once with kInterrupted. A closed pipe and a file past its size limit make a write fail,
/// and do not kill the process.
void handle_signals();
/// From now on Ctrl-C and SIGTERM only set interrupted(). A second Ctrl-C still exits at once.
void defer_interrupts();
/// The same for Ctrl-C alone: SIGTERM still exits at once.
void defer_ctrl_c();
bool interrupted();
/// The next Ctrl-C is a first one again.
void forget_interrupt();

/// Until a line has been typed on standard input, or it has ended. Returns false if interrupted() comes first.
bool wait_for_input();

bool is_terminal(std::FILE* stream);
int terminal_columns(std::FILE* stream);

}  // namespace whelp::app
