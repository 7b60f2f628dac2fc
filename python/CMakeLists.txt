find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are compiled in this folder too, and our warnings are not for them.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

# nanobind honours STABLE_ABI from Python 3.12 on.
nanobind_add_module(_native STABLE_ABI NB_DOMAIN moefuse NOMINSIZE NB_SUPPRESS_WARNINGS
  src/convert.cpp src/layers.cpp src/module.cpp src/tensors.cpp src/weights.cpp)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE moefuse fmt::fmt)
target_compile_definitions(_native PRIVATE MOEFUSE_VERSION="${PROJECT_VERSION}")

set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})

set(CMAKE_INSTALL_MESSAGE NEVER)

# The package carries the library, the command, and fmt and Highway where the system's are shared libraries.
set(component COMPONENT python EXCLUDE_FROM_ALL)
set(libraries LIBRARY DESTINATION moefuse/${CMAKE_INSTALL_LIBDIR} ${component})
install(TARGETS _native LIBRARY DESTINATION moefuse ${component})
install(TARGETS moefuse moefuse_cli RUNTIME_DEPENDENCY_SET bundled
  RUNTIME DESTINATION moefuse/bin ${component} ${libraries} NAMELINK_SKIP)
install(RUNTIME_DEPENDENCY_SET bundled PRE_INCLUDE_REGEXES "^lib(fmt|hwy)" PRE_EXCLUDE_REGEXES "." ${libraries})

if(SKBUILD)
  # A wheel holds no symbolic links, so each of the library's names would be a copy of it.
  set_property(TARGET moefuse PROPERTY VERSION)
  set_property(TARGET moefuse PROPERTY SOVERSION)
  return()
endif()

# Any other build leaves the same package in <build>/site, to put on PYTHONPATH.
install(DIRECTORY moefuse moefuse_command DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
add_custom_target(moefuse_site ALL
  COMMAND ${CMAKE_COMMAND} --install ${CMAKE_CURRENT_BINARY_DIR} --component python --prefix ${PROJECT_BINARY_DIR}/site)
add_dependencies(moefuse_site _native moefuse_cli)
