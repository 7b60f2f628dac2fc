file(GLOB codecs CONFIGURE_DEPENDS codecs/*.cu)
target_sources(moefuse PRIVATE backend.cpp combine.cu few_routes.cu pack.cu plan.cu round.cu ${codecs})
