cmake_minimum_required(VERSION 3.28)
project(new_model LANGUAGES CXX)

find_package(whelp REQUIRED)

add_executable(new_model main.cpp)
target_link_libraries(new_model PRIVATE whelp::whelp)
