#pragma once

#include <cstdio>
#include <string_view>

// What the command line asks of the operating system.

namespace whelp::app {

/// Otherwise the next file to be opened would take a closed stream's number, and what is printed would land in it.
void fill_closed_streams();

/// Ctrl-C, SIGTERM and SIGHUP exit at once with kInterrupted. A closed pipe and a file past its size limit make a write
/// fail, and do not kill the process.
void handle_signals();
/// From now on those three only set interrupted(). A second Ctrl-C still exits at once.
void defer_interrupts();
/// The same for Ctrl-C alone: SIGTERM and SIGHUP still exit at once.
void defer_ctrl_c();
bool interrupted();
/// The next Ctrl-C is a first one again.
void forget_interrupt();

/// Until a line has been typed on standard input, or it has ended. Returns false if interrupted() comes first.
bool wait_for_input();

bool is_terminal(std::FILE* stream);
bool takes_colour(std::FILE* stream);
int terminal_columns(std::FILE* stream);
/// Empty if it is not set.
std::string_view environment(const char* name);

}  // namespace whelp::app
