"""The roles that a column can have, and the column names that are recognised for each."""

# Each string is a group of names as `normalize_name` spells them. A later group is tried only if
# no column matches an earlier one.
DEPARTURE_NAMES = "departure departuretime starttime startedat"
ROLE_NAMES = {
    "trip": (
        "tripid trajectoryid trajid trackid traceid journeyid rideid tripno tripnumber",
        "trip trajectory journey ride orderid bookingid tid",
        "id",
    ),
    "driver": ("driverid", "driver userid uid"),
    "vehicle": (
        "vehicleid taxiid cabid carid truckid busid",
        "vehicle taxi cab deviceid unitid assetid trackerid",
        "vin imei plate licenseplate licenceplate registration device",
    ),
    "lat": (
        "lat latitude gpslat gpslatitude latdeg latitudedeg",
        "y northing",
        "late7 latitudee7 late6 latitudee6 late5 latitudee5",
    ),
    "lon": (
        "lon lng long longitude gpslon gpslng gpslongitude londeg longitudedeg",
        "x easting",
        "lone7 lnge7 longitudee7 lone6 lnge6 longitudee6 lone5 lnge5 longitudee5",
    ),
    "time": (
        "time timestamp datetime gpstime fixtime devicetime recordedat timeutc utctime "
        "timestamputc datetimeutc timestampms timems unixtime epoch times timestamps coordtimes",
        "localtime eventtime ts t utc",
        DEPARTURE_NAMES,
    ),
    "date": ("date gpsdate", "startdate"),
    "accuracy": ("accuracy accuracym horizontalaccuracy gpsaccuracy hacc",),
    "heading": ("heading headingdeg bearing course", "headingdegrees"),
    "occupied": ("occupied isoccupied occupancy hired haspassenger",),
    "geometry": (
        "geometry geom thegeom wkt wkb polyline encodedpolyline linestring",
        "coordinates coords",
    ),
    "segments": ("segments segmentids", "segmentid segment"),
    "nodes": ("nodes nodeids osmnodes osmnodeids", "nodeid osmnodeid node"),
}
ROLES = tuple(ROLE_NAMES)
STEP_ROLES = ("segments", "nodes")  # of trips that are already matched

# Virtual columns, whose value is the name of the row's file or of that file's directory.
FILE_NAME_COLUMN = "@file"
DIRECTORY_NAME_COLUMN = "@directory"
