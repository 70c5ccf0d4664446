#include <exception>
#include <new>

#include "commands.h"
#include "console.h"
#include "system.h"
#include "whelp/error.h"

int main(int argc, char** argv) {
  using namespace whelp::app;
  fill_closed_streams();
  handle_signals();
  try {
    return run_command_line({train_command(), data_command(), generate_command(), chat_command(), serve_command(),
                             eval_command(), tokenize_command(), export_command(), bench_command(), devices_command()},
                            {argv + 1, argv + argc});
  } catch (const whelp::InputError& error) {
    print_error(error.message());
    return kBadInput;
  } catch (const whelp::Error& error) {
    print_error(error.message());
  } catch (const std::bad_alloc&) {
    print_error("out of memory");
  } catch (const std::exception& error) {
    print_error(error.what());
  }
  return kFailed;
}
