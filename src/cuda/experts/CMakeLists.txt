file(GLOB codecs CONFIGURE_DEPENDS codecs/*.cu)
target_sources(moefuse PRIVATE backend.cpp combine.cu few_routes.cpp pack.cu plan.cu round.cu ${codecs})
