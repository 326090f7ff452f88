# Fails on a CMake whose CTest cannot write JUnit XML.
cmake_minimum_required(VERSION 3.21)
